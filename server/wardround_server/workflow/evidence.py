"""The rounds that follow the scoring of the final model: thresholds, breakdowns and variances."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import scipy
from pydantic import ValidationError

from wardround_common import metrics
from wardround_common.arrays import Integers
from wardround_common.errors import ConfigError, format_validation_error, suggest_name
from wardround_common.evidence.predictions import Counts
from wardround_common.evidence.subgroups import Attribute, parse_subgroups
from wardround_common.names import normalize_name
from wardround_common.plan import Plan
from wardround_common.protocol.aggregation import Scope
from wardround_common.protocol.evidence import (
    BreakdownReply,
    BreakdownRequest,
    ThresholdReply,
    ThresholdRequest,
    VarianceReply,
    VarianceRequest,
    get_site_variance_shapes,
)
from wardround_server.aggregation.aggregator import Aggregator, InvalidSumError
from wardround_server.aggregation.cell_suppression import assign_validation_cells
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.evidence import ClassSizes, Measurements, Threshold
from wardround_server.transport.site_client import InvalidReplyError
from wardround_server.workflow.validation import ValidatedModel

# Above these log-odds, float32 probabilities are too close to 1 to compare with a threshold.
_MAX_THRESHOLD_LOG_ODDS = 9
_NUMBER = re.compile(r"\d+")


def check_study_options(plan: Plan) -> None:
    """Raise ConfigError if `subgroups` or `target_sensitivity` cannot be measured."""
    try:
        parse_subgroups(plan.subgroups)
    except ValueError as error:
        problem = (
            format_validation_error(error, Attribute)
            if isinstance(error, ValidationError)
            else error
        )
        raise ConfigError(f"The plan's subgroups are not valid. {problem}") from error
    classes = plan.list_classes(len(plan.tasks))
    for name in plan.target_sensitivity:
        if normalize_name(name) not in map(normalize_name, classes):
            raise ConfigError(
                f"target_sensitivity names {name!r}, which is not a class of the plan. "
                + suggest_name(name, classes)
            )


def collect_sizes(inventory: DataInventory, task_count: int) -> dict[str, dict[int, ClassSizes]]:
    tasks = inventory.plan.tasks[:task_count]
    used = (inventory.get_training_cohorts(tasks), inventory.get_validation_cohorts(tasks))
    sizes: dict[str, dict[int, ClassSizes]] = {}
    for site, cohort in inventory.get_cohorts(tasks).items():
        for ref in cohort:
            item = inventory.get_class_inventory(site, ref.name)
            trains, validates = (ref in cohorts.get(site, ()) for cohorts in used)
            sizes.setdefault(site, {})[ref.index] = ClassSizes(
                images=(item.train * trains, item.val * validates, item.test),
                patients=(
                    item.train_patients * trains,
                    item.val_patients * validates,
                    item.test_patients,
                ),
            )
    return sizes


def assign_grades(plan: Plan, classes: Sequence[str]) -> tuple[int, ...] | None:
    """Rank by the plan's `classes`, else by the numbers in the names, else by first appearance."""
    if not plan.ordinal:
        return None
    keys = [[int(number) for number in _NUMBER.findall(name)] for name in classes]
    listed = [normalize_name(name) for name in plan.classes]
    if set(listed).issuperset(map(normalize_name, classes)):
        keys = [[listed.index(normalize_name(name))] for name in classes]
    order = sorted(range(len(classes)), key=lambda index: keys[index] if all(keys) else [index])
    return tuple(np.argsort(order).tolist())


def select_cutoff_bin(histogram: Integers, target_sensitivity: float) -> int:
    """Return the highest bin from which the positives in `histogram` reach the target."""
    sensitivities = histogram[::-1].cumsum()[::-1] / histogram.sum()
    max_bin = np.searchsorted(metrics.SCORE_EDGES, _MAX_THRESHOLD_LOG_ODDS)
    return int(min(np.flatnonzero(sensitivities >= target_sensitivity)[-1], max_bin))


def fit_thresholds(
    aggregator: Aggregator, inventory: DataInventory, model: ValidatedModel
) -> tuple[Threshold, ...]:
    """Set a threshold for each of the plan's `target_sensitivity` on pooled validation images."""
    plan, floor = inventory.plan, inventory.evaluation_floor
    names = [normalize_name(name) for name in plan.list_classes(aggregator.task_number)]
    targets = {
        names.index(key): target
        for name, target in plan.target_sensitivity.items()
        if (key := normalize_name(name)) in names
    }
    thresholds = {i: Threshold(class_index=i, target_sensitivity=t) for i, t in targets.items()}
    cohorts = inventory.get_validation_cohorts(plan.tasks[: aggregator.task_number])
    patient_counts = inventory.sum_counts(cohorts, "val_patients", len(names))
    # A class that shares its validation cell with a small one would expose that one.
    cells = assign_validation_cells(patient_counts, floor) if max(patient_counts) >= floor else ()
    indices = [i for i in thresholds if patient_counts[i] >= floor and cells.count(i) == 1]
    if not indices or len(names) == 1:
        return tuple(thresholds.values())
    scopes = {site: Scope(evaluation=cohort) for site, cohort in cohorts.items()}
    request = ThresholdRequest(
        round=aggregator.create_round(scopes),
        encoder=model.encoder,
        head=model.head,
        classes=tuple(indices),
    )
    histograms = aggregator.sum_replies(request, scopes, ThresholdReply)[0]["histograms"]
    image_counts = inventory.sum_counts(cohorts, "val", len(names))
    for index, histogram in zip(indices, histograms.astype(np.int64), strict=True):
        if (histogram < 0).any() or histogram.sum() != image_counts[index]:
            raise InvalidSumError(scopes, "its counts do not add up to the number of images")
        cutoff_bin = select_cutoff_bin(histogram, targets[index])
        log_odds = metrics.SCORE_EDGES[cutoff_bin - 1] if cutoff_bin else -np.inf
        thresholds[index] = Threshold(
            class_index=index,
            target_sensitivity=targets[index],
            cutoff_bin=cutoff_bin,
            probability=scipy.special.expit(log_odds),
            validation_sensitivity=histogram[cutoff_bin:].sum() / histogram.sum(),
        )
    return tuple(thresholds.values())


def measure_pool(
    aggregator: Aggregator,
    inventory: DataInventory,
    model: ValidatedModel,
    scopes: Mapping[str, Scope],
    *,
    counts: Counts,
    repeat_counts: Integers,
    thresholds: Sequence[Threshold],
) -> Measurements:
    """Measure the sites in `scopes`.

    `counts` are their pooled scores, and `repeat_counts` each class's patients with several images.
    """
    plan, floor = inventory.plan, inventory.evaluation_floor
    breakdown = BreakdownRequest(
        round=aggregator.create_round(scopes),
        encoder=model.encoder,
        head=model.head,
        combined_classes=tuple(np.flatnonzero(repeat_counts >= floor).tolist()),
        attributes=parse_subgroups(plan.subgroups),
    )
    subgroup_counts, patient_counts = _fetch_breakdown(aggregator, breakdown, scopes, counts)
    request = VarianceRequest(
        **{name: value for name, value in breakdown if name != "kind"},
        image_counts=counts,
        patient_counts=patient_counts,
        subgroup_counts=subgroup_counts,
        cutoffs={t.class_index: t.cutoff_bin for t in thresholds if t.cutoff_bin is not None},
        grades=assign_grades(plan, plan.list_classes(aggregator.task_number)),
    )
    variances, replies = aggregator.sum_replies(request, scopes, VarianceReply)
    if any((total < 0).any() for total in variances.values()):
        raise InvalidSumError(scopes, "a variance is negative")
    for site, reply in replies.items():
        _check_variance_reply(site, reply, request)
    return Measurements(
        variances=variances,
        site_variances={site: reply.variances for site, reply in replies.items()},
        site_threshold_counts={site: reply.threshold_counts for site, reply in replies.items()},
        patient_counts=patient_counts,
        uncombined_classes=tuple(i for i, count in enumerate(repeat_counts) if 0 < count < floor),
        subgroup_counts=subgroup_counts,
    )


def _fetch_breakdown(
    aggregator: Aggregator, request: BreakdownRequest, scopes: Mapping[str, Scope], counts: Counts
) -> tuple[Integers, Counts | None]:
    if not (request.combined_classes or request.attributes):
        return np.zeros(request.subgroup_shape, np.int64), None
    sums, _ = aggregator.sum_replies(request, scopes, BreakdownReply)
    totals = {name: total.astype(np.int64) for name, total in sums.items()}
    is_negative = any((total < 0).any() for total in totals.values())
    subgroups, image_counts = totals.pop("subgroups"), counts.confusion.sum(axis=1)
    if (
        is_negative
        or (subgroups > subgroups[..., 1:2]).any()
        or (subgroups[..., 1] > image_counts).any()
        or (totals and (totals["confusion"].sum(axis=1) > image_counts).any())
    ):
        raise InvalidSumError(scopes, "a count is negative or exceeds the number of images")
    return subgroups, Counts(**totals) if totals else None


def _check_variance_reply(site: str, reply: VarianceReply, request: VarianceRequest) -> None:
    expected = get_site_variance_shapes(request.class_count, len(request.cutoffs))
    expected["threshold_counts"] = (len(request.cutoffs), 2, 2)
    arrays = reply.variances | {"threshold_counts": reply.threshold_counts}
    if {name: array.shape for name, array in arrays.items()} != expected:
        raise InvalidReplyError(site, "variances or threshold counts of the wrong shape")
    if reply.threshold_counts.dtype != np.int64 or any((a < 0).any() for a in arrays.values()):
        raise InvalidReplyError(site, "a negative variance, or an invalid count at a threshold")
