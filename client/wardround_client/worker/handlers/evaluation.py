"""Handlers that score validation and test images."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from wardround_client.privacy.release_filter import Result
from wardround_client.privacy.small_cells import check_cell_size
from wardround_client.worker.handlers.context import JobContext
from wardround_client.worker.handlers.scored_cases import ScoredCases
from wardround_common import membership_audit, metrics
from wardround_common.protocol.base import Split
from wardround_common.protocol.evaluation import (
    ScoreReply,
    ScoreRequest,
    ValidationReply,
    ValidationRequest,
)
from wardround_common.protocol.inventory import Cohort


def handle_validation(request: ValidationRequest, context: JobContext) -> Result:
    data, scope, floor = context.data, request.scope, context.data.config.evaluation_floor
    patients = _list_patients(scope.evaluation, "val", context)
    if len(request.round.participants) == 1:
        _check_validation_cells(request, patients, floor)
    audited = tuple(
        class_ref
        for class_ref in scope.training
        if request.class_count > 1 and len(set(patients.get(class_ref.index, ()))) >= floor
    )
    summands = {name: np.zeros(spec.shape) for name, spec in request.get_layout().items()}
    for position, candidate in enumerate(request.candidates):
        groups = data.embed_split(candidate.encoder, scope.evaluation, "val", context.reporter)
        features_by_class = dict(zip(patients, groups, strict=True))
        for index, features in features_by_class.items():
            for option, head in enumerate(candidate.list_heads()):
                logits = head.compute_logits(features)
                cell = (position, option, request.cells[index])
                summands["correct"][cell] += metrics.count_predictions(logits)[index]
                summands["log_loss"][cell] += metrics.sum_log_losses(logits, index)
            if candidate.reference:
                summands["distances"][position] += candidate.reference.compute_histogram(features)
        groups = data.embed_split(candidate.encoder, audited, "train", context.reporter)
        for class_ref, members in zip(audited, groups, strict=True):
            summands["membership"][position, class_ref.index] = membership_audit.compute_histograms(
                candidate.head.compute_logits(members),
                candidate.head.compute_logits(features_by_class[class_ref.index]),
                class_ref.index,
            )
    return Result(ValidationReply(), summands)


def handle_score(request: ScoreRequest, context: JobContext) -> Result:
    scored = ScoredCases.compute(request.encoder, request.head, request.scope, context)
    pooled = scored.predictions.select(scored.is_pooled)
    summands = {**dict(pooled.count()), "repeat_patients": pooled.count_repeat_patients()}
    return Result(ScoreReply(groups=scored.count_groups()), summands)


def _list_patients(cohort: Cohort, split: Split, context: JobContext) -> dict[int, list[str]]:
    """Return the patient of each case, by class index."""
    splits = context.data.catalog.get_splits(cohort, split)
    return {
        class_ref.index: [case.unit for case in class_split.cases]
        for class_ref, class_split in zip(cohort, splits, strict=True)
    }


def _check_validation_cells(
    request: ValidationRequest, patients: Mapping[int, list[str]], floor: int
) -> None:
    """With one participant, the sums are the site's own cells."""
    cells: dict[int, set[str]] = defaultdict(set)
    for index, class_patients in patients.items():
        cells[request.cells[index]].update(class_patients)
    for cell in cells.values():
        check_cell_size(cell, floor)
