"""A site's directory, and its settings, which the coordinator cannot override."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator

from wardround_client.methods import ALLOWED, describe_missing_method
from wardround_client.readers import get_data_directory
from wardround_client.readers.options import ReaderOptions
from wardround_common.errors import ConfigError, StorageError, format_validation_error
from wardround_common.io.toml_io import read_record, write_record
from wardround_common.names import SiteName
from wardround_common.plan_options import Epsilon
from wardround_common.protocol.enrolment import Address
from wardround_common.records import AnyCase
from wardround_common.runtime.device_names import DEVICE_PATTERN


class SiteConfig(ReaderOptions):
    """The keys of site.toml."""

    format: int = 1
    name: SiteName
    data: Path
    """The directory of labelled images, or their label sheet. Nothing is ever written there."""
    address: Address | None = None
    """The coordinator, as HOST:PORT. The site connects to nothing else."""
    proxy: str | None = Field(None, pattern=r"^https?://\S+$", examples=["http://proxy:3128"])
    """The HTTPS proxy to connect through. Unset, HTTPS_PROXY and NO_PROXY apply."""
    methods: tuple[Annotated[str, AnyCase], ...] = ALLOWED
    """The methods that this site runs. A plug-in method must be listed here."""
    evaluate_only: bool = False
    """Score models, but never train or send statistics of features."""
    floor: int = Field(10, ge=3)
    """A class with fewer training patients (images, where patients are unknown) is excluded from
    training and statistics. Statistics are sent again only once this many patients have changed."""
    evaluation_floor: int = Field(3, ge=2)
    """The smallest number of patients behind any evaluation figure. A val or test split must
    also change by this many patients to be evaluated again."""
    max_missing: float = Field(0.2, ge=0, le=1)
    """The run waits if a larger fraction of a class's images from a finished task is missing."""
    device: Annotated[str, AnyCase] = Field("auto", pattern=DEVICE_PATTERN)
    """auto, cpu, cuda or cuda:N. Restart the site after a change."""
    max_job_hours: PositiveFloat = 72
    """A job that runs for longer fails."""
    max_memory_gb: PositiveFloat | None = Field(None, examples=[16])
    """Main memory for the worker, which needs at least 3. Restart the site after a change."""
    max_model_mb: PositiveFloat = 1000
    """A larger encoder is refused."""
    max_requests_per_task: PositiveInt = 5
    """Of each kind of request for statistics. A task needs one, unless its inputs change."""
    max_tasks: PositiveInt = 200
    """A request for a later task is refused."""
    max_rounds: PositiveInt = 100
    """A later round of fedavg within a task is refused."""
    max_classes: PositiveInt = 100
    """A head with more classes is refused, since each reveals one direction of the statistics."""
    max_epsilon: Epsilon | None = Field(None, examples=[8])
    """Requires differential privacy: the most to spend on a patient, over all tasks and runs."""

    @field_validator("methods")
    @classmethod
    def _check_methods_installed(cls, methods: tuple[str, ...]) -> tuple[str, ...]:
        for name in methods:
            if problem := describe_missing_method(name):
                raise ValueError(problem)
        return methods


def make_config(values: Mapping[str, object]) -> SiteConfig:
    """Validate the keys of a site.toml, raising ConfigError."""
    try:
        return SiteConfig.model_validate(values)
    except ValidationError as error:
        raise ConfigError(format_validation_error(error, SiteConfig)) from error


@dataclass(frozen=True)
class SiteDirectory:
    """The paths of everything that a site stores."""

    root: Path

    @property
    def config(self) -> Path:
        return self.root / "site.toml"

    @property
    def authority(self) -> Path:
        return self.root / "authority.crt"

    @property
    def key(self) -> Path:
        return self.root / "site.key"

    @property
    def cohorts(self) -> Path:
        return self.root / "cohorts"

    @property
    def privacy_budget(self) -> Path:
        return self.root / "privacy-budget.sqlite"

    @property
    def shelf(self) -> Path:
        return self.root / "shelf"

    @property
    def cache(self) -> Path:
        """Decoded images, features, weights and checkpoints. All of it can be rebuilt."""
        return self.root / "cache"

    @property
    def file_index(self) -> Path:
        return self.cache / "fingerprints.json"

    @property
    def flower(self) -> Path:
        return self.root / "flower"

    @property
    def audit(self) -> Path:
        return self.root / "audit.jsonl"

    @property
    def contact_sheet(self) -> Path:
        return self.root / "contact-sheet.png"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def model(self) -> Path:
        return self.root / "model.safetensors"

    @property
    def log(self) -> Path:
        return self.root / "site.log"

    @property
    def last_error(self) -> Path:
        return self.root / "last-error.txt"

    @property
    def crash_counter(self) -> Path:
        return self.root / ".deaths"

    @property
    def pause_marker(self) -> Path:
        return self.root / "paused"

    def read_config(self) -> SiteConfig:
        if not self.config.exists():
            raise StorageError(
                f"{self.root} is not a site directory: it has no site.toml. "
                "Create one with: wardround site join"
            )
        config = read_record(SiteConfig, self.config, "site settings")
        return config.model_copy(update={"data": self.root / config.data.expanduser()})

    def check_separate_from(self, data: Path) -> None:
        """Raise ConfigError if the site directory and `data` contain one another."""
        root, data = self.root.resolve(), get_data_directory(data).resolve()
        if root.is_relative_to(data) or data.is_relative_to(root):
            raise ConfigError(
                f"The site directory {root} and the data {data} lie one inside the other. "
                "Separate them: the site directory is written to, and `site leave` deletes it."
            )

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.root.chmod(0o700)

    def write_config(self, config: SiteConfig) -> None:
        write_record(config, self.config)
