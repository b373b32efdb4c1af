"""The reader layer: a path becomes cases, and a case becomes pixels."""

from wardround_client.readers.labelled import (
    describe_missing_patients,
    get_data_directory,
    read_cases,
)
from wardround_client.readers.unlabelled import read_unlabelled

__all__ = ["describe_missing_patients", "get_data_directory", "read_cases", "read_unlabelled"]
