"""Compute a model's metrics on local labelled data."""

from collections.abc import Sequence

import numpy as np

from wardround_client.readers.case import Listing, list_class_names, split_classes
from wardround_common import metrics
from wardround_common.arrays import Floats, Integers
from wardround_common.errors import DataError, format_list
from wardround_common.models.model_file import ModelCard
from wardround_common.names import normalize_name
from wardround_common.task_types import MULTI_LABEL
from wardround_server.reporting.results import ExternalResults
from wardround_server.reporting.results_local import score_finding_predictions, score_predictions


class Evaluation(ExternalResults):
    """Metrics in [0, 1], over the classes present in the data."""

    classes: tuple[str, ...]
    unfamiliar: float | None
    """The fraction of images flagged as out of distribution."""
    left_out_patients: int | None
    """Those used for training or validation. None if no site's records were consulted."""
    notes: tuple[str, ...]


def get_label_indices(listing: Listing, card: ModelCard) -> Integers:
    """Return each case's class index, or its outcome for each finding: 1, 0, or -1 if unknown.

    Raises:
        DataError: A label is not a class of the model, or no finding is.
    """
    cases, classes = listing.cases, card.classes
    if card.task_type == "multi-label":
        return _get_outcomes(listing, classes)
    indices = {normalize_name(name): index for index, name in enumerate(classes)}
    labels = {case.label for case in cases}
    if unknown := sorted(label for label in labels if normalize_name(label) not in indices):
        raise DataError(
            f"The model has no class for the labels {format_list(unknown)}. Its classes are "
            f"{format_list(classes)}. "
            "Map each label with --label WORD=CLASS, or remove those images."
        )
    return np.array([indices[normalize_name(case.label)] for case in cases])


def _get_outcomes(listing: Listing, findings: Sequence[str]) -> Integers:
    indices = {normalize_name(n): i for i, n in enumerate(MULTI_LABEL.list_classes(findings))}
    rows = {case.label: np.full(len(findings), -1) for case in listing.cases}
    for label, row in rows.items():
        for key in indices.keys() & map(normalize_name, split_classes(label)):
            row[indices[key] // 2] = indices[key] % 2
    outcomes = np.array([rows[case.label] for case in listing.cases])
    found = MULTI_LABEL.list_labels(sorted(list_class_names(listing.cases)))
    unknown = [name for name in found if normalize_name(name) not in indices]
    unscored = [name for name, column in zip(findings, outcomes.T, strict=True) if column.max() < 0]
    if len(unscored) == len(findings):
        raise DataError(
            f"The data has the findings {format_list(unknown)}, and the model has "
            f"{format_list(findings)}. Map each with --label WORD=FINDING."
        )
    if unknown:
        listing.notes.append(
            f"The model has no finding {format_list(unknown)}. Map one with --label WORD=FINDING."
        )
    if unscored:
        listing.notes.append(f"The data does not annotate {format_list(unscored)}.")
    return outcomes


def build_evaluation(
    card: ModelCard,
    listing: Listing,
    labels: Integers,
    logits: Floats,
    unfamiliar_flags: Sequence[bool | None],
    left_out_count: int | None,
) -> Evaluation:
    """Return the metrics of (cases, classes) `logits` against `get_label_indices`."""
    # `Case.unit` falls back on the file digest, which is computed only at a site.
    patients = [
        case.unit if case.patient else str(index) for index, case in enumerate(listing.cases)
    ]
    if card.task_type == "multi-label":
        scores = score_finding_predictions(card, labels, logits, patients)
    else:
        scores = score_predictions(card.classes, labels.tolist(), logits, patients, card.thresholds)
    return Evaluation(
        **dict(scores),
        classes=card.classes,
        unfamiliar=metrics.compute_mean(unfamiliar_flags),
        left_out_patients=left_out_count,
        notes=tuple(listing.notes),
    )
