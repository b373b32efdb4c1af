"""What a handler may use."""

from dataclasses import dataclass

from wardround_client.data.site_data import SiteData
from wardround_client.progress import ProgressReporter
from wardround_common.secure_aggregation import Keyring


@dataclass(frozen=True)
class JobContext:
    data: SiteData
    keyring: Keyring
    reporter: ProgressReporter
