"""List a site's cases and assign their splits."""

from wardround_client.config import SiteConfig, SiteDirectory
from wardround_client.errors import SiteError
from wardround_client.readers import (
    describe_missing_patients,
    partition_file,
    read_cases,
    validation,
)
from wardround_client.readers.case import Listing
from wardround_client.readers.decoding import CaseDecoder, make_decode_error
from wardround_client.readers.file_index import FileIndex
from wardround_client.readers.label_file import EmptySheetError
from wardround_client.readers.splits import assign_hash_splits
from wardround_common.errors import DataError, WardroundError

_DECODED_SAMPLE_SIZE = 100


def check_data_exists(config: SiteConfig) -> None:
    """Raise SiteError if `config.data` is missing or empty, as an unmounted disk is."""
    data = config.data
    if not data.exists() or (data.is_dir() and not any(data.iterdir())):
        raise SiteError("absent", "Its data directory is missing.", f"{data} is missing or empty.")


def list_cases(config: SiteConfig, directory: SiteDirectory) -> Listing:
    """Return the site's cases, each with a split.

    Raises:
        SiteError: The data is invalid, or the site would train without knowing its patients.
    """
    check_data_exists(config)
    file_index = FileIndex(directory.file_index)
    try:
        listing = read_cases(config.data, file_index, config)
    except WardroundError as error:
        raise SiteError("data", "Its data cannot be listed.", str(error)) from error
    file_index.save()
    if config.data.suffix == partition_file.SUFFIX:  # A simulation has split and checked it.
        return listing
    if problem := _describe_patient_problem(config, listing):
        raise SiteError(
            "data",
            "Its patients cannot be determined. Its operator must map a patient column or "
            "directory level, or set ignore_patient_ids; `wardround site check` lists the choices.",
            f"{problem} Give the option to: wardround site configure {directory.root}",
        )
    if config.evaluate_only:
        listing.cases = [case._replace(split=case.split or "test") for case in listing.cases]
    else:
        listing.cases = assign_hash_splits(listing.cases)
    listing.notes += validation.describe_overlaps(listing.cases)
    return listing


def validate_data(config: SiteConfig, file_index: FileIndex) -> Listing:
    """List the data and decode a sample of it, without writing anything.

    A label sheet without rows is valid: it states that the site has no images yet.

    Raises:
        DataError: `list_cases` would fail, or a sampled image cannot be decoded.
    """
    try:
        check_data_exists(config)
        listing = read_cases(config.data, file_index, config)
    except SiteError as error:
        raise DataError(f"{error} Check --data.") from error
    except EmptySheetError as error:
        return Listing(notes=[str(error)])
    if problem := _describe_patient_problem(config, listing):
        raise DataError(problem)
    sample = listing.cases[:: len(listing.cases) // _DECODED_SAMPLE_SIZE + 1]
    if errors := [str(error) for error in CaseDecoder().map_cases(sample, lambda _: None) if error]:
        raise make_decode_error(errors)
    return listing


def _describe_patient_problem(config: SiteConfig, listing: Listing) -> str | None:
    if config.evaluate_only or config.ignore_patient_ids:
        return None
    if missing := describe_missing_patients(listing, config.data):
        return (
            f"Splits and the floor count patients, but {missing} "
            "If each image is of a different patient, set --ignore-patient-ids."
        )
    return None
