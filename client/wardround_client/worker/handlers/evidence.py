"""Handlers for thresholds, results by patient and subgroup, variances, and earlier models."""

import numpy as np

from wardround_client.errors import SiteError
from wardround_client.privacy.release_filter import Result
from wardround_client.privacy.small_cells import check_cell_size
from wardround_client.privacy.subgroup_cells import NO_GROUP, round_variances, suppress_subgroups
from wardround_client.readers.attributes import read_attributes
from wardround_client.worker.handlers.context import JobContext
from wardround_client.worker.handlers.scored_cases import ScoredCases
from wardround_common import metrics
from wardround_common.arrays import Floats
from wardround_common.errors import DataError
from wardround_common.evidence.predictions import Mask, Predictions
from wardround_common.evidence.variances import (
    Variances,
    compute_ratio_influences,
    compute_variances,
    sum_squared_totals,
)
from wardround_common.protocol.evidence import (
    PATIENT_PREFIX,
    BreakdownReply,
    BreakdownRequest,
    RescoreReply,
    RescoreRequest,
    ThresholdReply,
    ThresholdRequest,
    VarianceReply,
    VarianceRequest,
    get_site_variance_shapes,
)


def handle_threshold(request: ThresholdRequest, context: JobContext) -> Result:
    data, histograms = context.data, np.zeros(request.get_layout()["histograms"].shape)
    cohort = tuple(ref for ref in request.scope.evaluation if ref.index in request.classes)
    splits = data.catalog.get_splits(cohort, "val")
    groups = data.embed_split(request.encoder, cohort, "val", context.reporter)
    for class_ref, split, features in zip(cohort, splits, groups, strict=True):
        if len(request.round.participants) == 1:
            check_cell_size([case.unit for case in split.cases], data.config.evaluation_floor)
        index, logits = class_ref.index, request.head.compute_logits(features)
        histogram = metrics.compute_score_histograms(logits, index)[index, 1]
        histograms[request.classes.index(index)] = histogram
    return Result(ThresholdReply(), {"histograms": histograms})


def handle_breakdown(request: BreakdownRequest, context: JobContext) -> Result:
    scored = ScoredCases.compute(request.encoder, request.head, request.scope, context)
    predictions, counts = scored.predictions, np.zeros(request.subgroup_shape)
    for position, in_subgroup in enumerate(_list_subgroup_masks(request, scored, context)):
        for index in np.unique(predictions.labels[in_subgroup]):
            mask = in_subgroup & (predictions.labels == index)
            correct_count = predictions.is_correct[mask].sum()
            counts[position, index] = correct_count, mask.sum(), predictions.count_patients(mask)
    patient_counts = _combine_patients(request, scored, context).count()
    return Result(BreakdownReply(), {**dict(patient_counts), "subgroups": counts})


def handle_variance(request: VarianceRequest, context: JobContext) -> Result:
    scored = ScoredCases.compute(request.encoder, request.head, request.scope, context)
    pooled = scored.predictions.select(scored.is_pooled)
    summands = compute_variances(pooled, request.image_counts, request.cutoffs, request.grades)
    if request.patient_counts:
        patients = _combine_patients(request, scored, context)
        variances = compute_variances(patients, request.patient_counts, {}, request.grades)
        summands |= {PATIENT_PREFIX + name: values for name, values in variances.items()}
    summands |= _compute_subgroup_variances(request, scored, context)

    published = scored.predictions.select(scored.is_published)
    counts = published.count()
    own = compute_variances(published, counts, request.cutoffs, None)
    own |= _compute_accuracy_variances(scored)
    tables = [counts.count_at_cutoff(*cutoff) for cutoff in request.cutoffs.items()]
    reply = VarianceReply(
        variances={
            name: round_variances(own[name])
            for name in get_site_variance_shapes(request.class_count, len(request.cutoffs))
        },
        threshold_counts=np.array(tables, np.int64).reshape(-1, 2, 2),
    )
    return Result(reply, {name: round_variances(values) for name, values in summands.items()})


def handle_rescore(request: RescoreRequest, context: JobContext) -> Result:
    models = tuple(
        ScoredCases.compute(model.encoder, model.head, request.scope, context).count_groups()
        for model in request.list_models()
    )
    return Result(RescoreReply(models=models))


def _combine_patients(
    request: BreakdownRequest | VarianceRequest, scored: ScoredCases, context: JobContext
) -> Predictions:
    pooled, floor = (
        scored.predictions.select(scored.is_pooled),
        context.data.config.evaluation_floor,
    )
    # The counts by image minus those by patient cover only the patients with several images.
    repeat_counts = pooled.count_repeat_patients()[list(request.combined_classes)]
    if len(request.round.participants) == 1 and any(0 < count < floor for count in repeat_counts):
        message = f"It refused to combine the images of fewer patients than its floor, {floor}."
        raise SiteError("policy", message)
    return pooled.combine_patients(request.combined_classes)


def _list_subgroup_masks(
    request: BreakdownRequest | VarianceRequest, scored: ScoredCases, context: JobContext
) -> list[Mask]:
    """Return the cases of each subgroup of each attribute, after suppression."""
    if not (attributes := request.attributes):
        return []
    data, predictions = context.data, scored.predictions
    names = [attribute.name for attribute in attributes]
    try:
        columns = read_attributes(data.config.data, data.config, scored.cases, names)
    except DataError as error:
        raise SiteError("data", "Its subgroup columns cannot be read.", str(error)) from error
    groups = np.full((len(attributes), len(scored.cases)), NO_GROUP)
    for row, attribute, texts in zip(groups, attributes, columns, strict=True):
        found = {text: attribute.find_group(text) for text in set(texts)}
        row[:] = [NO_GROUP if found[text] is None else found[text] for text in texts]
    # Subgroups of a hidden cell would let the coordinator subtract it from the pooled row.
    groups[:, ~scored.is_published] = NO_GROUP
    for index in np.unique(predictions.labels[scored.is_published]):
        in_cell = scored.is_published & (predictions.labels == index)
        groups[:, in_cell] = suppress_subgroups(
            predictions.patients[in_cell], groups[:, in_cell], data.config.evaluation_floor
        )
    return [
        row == position
        for row, attribute in zip(groups, attributes, strict=True)
        for position in range(len(attribute.list_groups()))
    ]


def _compute_subgroup_variances(
    request: VarianceRequest, scored: ScoredCases, context: JobContext
) -> Variances:
    predictions, sensitivities = scored.predictions, np.zeros(request.subgroup_shape[:2])
    accuracies = np.zeros(len(sensitivities))

    def compute_variance(mask: Mask, totals: Floats) -> float:
        influences = compute_ratio_influences(predictions.is_correct[mask], 1, *totals[:2])
        return sum_squared_totals(influences, predictions.patients[mask])

    for position, in_subgroup in enumerate(_list_subgroup_masks(request, scored, context)):
        totals = request.subgroup_counts[position]
        accuracies[position] = compute_variance(in_subgroup, totals.sum(axis=0))
        for index in np.unique(predictions.labels[in_subgroup]):
            in_cell = in_subgroup & (predictions.labels == index)
            sensitivities[position, index] = compute_variance(in_cell, totals[index])
    return {"subgroup_accuracy": accuracies, "subgroup_sensitivity": sensitivities}


def _compute_accuracy_variances(scored: ScoredCases) -> Variances:
    """Accuracies come from the groups' totals, so they cover more than the published cells."""
    predictions = scored.predictions

    def compute_influences(mask: Mask) -> Floats:
        is_correct = predictions.is_correct & mask
        return compute_ratio_influences(is_correct, mask, is_correct.sum(), mask.sum())

    task_influences = np.zeros(len(scored.cases))
    for task in sorted({task for group in scored.groups for task in group.tasks}):
        indices = [i for group in scored.groups if task in group.tasks for i in group.classes]
        in_task = scored.is_counted & np.isin(predictions.labels, indices)
        task_influences += compute_influences(in_task)
    influences = {
        "accuracy": compute_influences(scored.is_counted),
        "task_accuracy_sum": task_influences,
    }
    return {
        name: np.array([sum_squared_totals(values, predictions.patients)])
        for name, values in influences.items()
    }
