"""Select the cases that `Model.evaluate` scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from wardround.inference.model_options import make_model_options
from wardround.inference.site_records import is_site_directory, read_training_record
from wardround_client.config import SiteDirectory
from wardround_client.readers import get_data_directory, read_cases
from wardround_client.readers.case import Case, Listing
from wardround_client.readers.file_index import FileIndex, inspect_file
from wardround_common.errors import DataError, format_list
from wardround_common.models.model_file import ModelCard
from wardround_common.names import normalize_name


def select_cases(
    data: Path,
    sites: Sequence[SiteDirectory],
    card: ModelCard,
    overrides: Mapping[str, object],
    *,
    include_trained: bool,
) -> tuple[Listing, int | None]:
    """List the cases to score.

    Args:
        data: Labelled images, or a site directory.
        sites: The sites whose training patients are left out, besides `data` if it is one.
        card: The model's card.
        overrides: Fields of `ReaderOptions`. Those that are set replace the site's.
        include_trained: Whether to keep the training patients, and every split.

    Returns:
        The cases with notes, and the number of patients left out; None if there was no check.
    """
    if is_site_directory(data):
        owner: SiteDirectory | None = SiteDirectory(data)
        sites, data = [SiteDirectory(data), *sites], SiteDirectory(data).read_config().data
    else:
        owner = next((site for site in sites if _is_data_of_site(data, site)), None)
    if owner and data.is_dir():
        data = owner.read_config().data
    # The index is never saved: a running site owns that file.
    inspect = FileIndex((owner or sites[0]).file_index) if sites else inspect_file
    layout = card.encoder.preprocessing
    options = make_model_options(card, overrides, owner.read_config() if owner else None)
    listing = read_cases(data, inspect, options, required_sequences=layout.required_sequences)
    if owner and card.task_type == "single-label":
        _drop_unknown_classes(listing, card.classes)
    left_out_count = _drop_patients(listing, sites, include_trained=include_trained)
    test_cases = [case for case in listing.cases if case.split == "test"]
    if include_trained:
        listing.notes.append("Training patients are included, so the scores may be too high.")
    elif 0 < len(test_cases) < len(listing.cases):
        listing.cases = test_cases
        listing.notes.append("Only the test split is evaluated.")
    elif not (sites or test_cases):
        listing.notes.append(
            "If the model was trained on any of these patients, the scores are too high. "
            "Pass --site DIRECTORY to leave out that site's training patients."
        )
    return listing, left_out_count if sites and not include_trained else None


def _is_data_of_site(data: Path, site: SiteDirectory) -> bool:
    site_data = site.read_config().data
    return data.resolve() in (site_data.resolve(), get_data_directory(site_data).resolve())


def _drop_unknown_classes(listing: Listing, classes: Sequence[str]) -> None:
    """A site's data may hold classes that the plan does not use."""
    keys, labels = set(map(normalize_name, classes)), {case.label for case in listing.cases}
    unknown = {label for label in labels if normalize_name(label) not in keys}
    if unknown and unknown != labels:
        listing.cases = [case for case in listing.cases if case.label not in unknown]
        listing.notes.append(
            f"Left out the labels {format_list(sorted(unknown))}, which are not classes of the "
            "model. Map them with --label WORD=CLASS."
        )


def _drop_patients(
    listing: Listing, sites: Sequence[SiteDirectory], *, include_trained: bool
) -> int:
    """Drop withdrawn and training patients, and return the number of the latter."""
    records = [read_training_record(site) for site in dict.fromkeys(sites)]
    withdrawn = {
        case.unit
        for record in records
        for case in listing.cases
        if record.pseudonyms.is_case_withdrawn(case)
    }
    cases = _exclude_units(listing.cases, withdrawn)
    if withdrawn:
        listing.notes.append(f"Withdrawn patients left out: {len(withdrawn):,}.")
    trained: set[str] = set()
    if not include_trained:
        trained = {case.unit for record in records for case in cases if record.contains(case)}
    listing.cases = _exclude_units(cases, trained)
    if not listing.cases:
        raise DataError(
            f"No image is left to evaluate: {len(trained):,} patients were used for training or "
            f"validation, and {len(withdrawn):,} are withdrawn. Give other images, or pass "
            "--include-trained."
        )
    if records and not include_trained:
        listing.notes.append(
            f"Left out {len(trained):,} patients ({len(cases) - len(listing.cases):,} images) that "
            "were used for training or validation. --include-trained scores them too."
        )
    return len(trained)


def _exclude_units(cases: Sequence[Case], units: set[str]) -> list[Case]:
    return [case for case in cases if case.unit not in units]
