"""Score a model on the sites' test images. The scores are reported, and decide nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from wardround_common.arrays import Integers
from wardround_common.evidence.predictions import Counts
from wardround_common.evidence.subgroups import parse_subgroups
from wardround_common.models.head import Head
from wardround_common.plan_options import POOLED
from wardround_common.protocol.aggregation import Scope, TestGroup
from wardround_common.protocol.evaluation import GroupScores, ScoreReply, ScoreRequest
from wardround_common.protocol.evidence import (
    MAX_RESCORED_MODELS,
    EarlierModel,
    RescoreReply,
    RescoreRequest,
)
from wardround_server.aggregation.aggregator import Aggregator, InvalidSumError
from wardround_server.aggregation.cell_suppression import (
    GroupSizes,
    can_rescore,
    select_rescored_groups,
    select_test_groups,
)
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.reporting.results_history import ScoreHistory
from wardround_server.reporting.results_pools import compute_accuracy
from wardround_server.storage.evidence import ExternalPool, Measurements, StoredEvidence
from wardround_server.storage.schema import GroupCounts, SiteCounts, TaskEntry
from wardround_server.transport.site_client import InvalidReplyError
from wardround_server.workflow import evidence
from wardround_server.workflow.validation import ValidatedModel

# The bias of a class that an earlier model lacks, so that it is never predicted.
_ABSENT_CLASS_BIAS = -1e30


@dataclass(frozen=True)
class TestCounts:
    """See the fields of TaskEntry with the same names."""

    test: dict[str, SiteCounts]
    ahead: dict[str, SiteCounts]
    confusion: Integers
    histograms: Integers
    confidence: Integers
    external_sites: tuple[str, ...] | None = None
    evidence: StoredEvidence | None = None
    rescored: dict[int, dict[str, SiteCounts]] = field(default_factory=dict)

    @classmethod
    def create_empty(cls, class_count: int) -> Self:
        return cls(test={}, ahead={}, **dict(Counts.create_empty(class_count)))


@dataclass(frozen=True)
class _PoolScores:
    sites: dict[str, SiteCounts]
    counts: Counts
    repeat_counts: Integers
    """For each class, the number of patients with several images."""
    measurements: Measurements | None = None


def score_model(
    aggregator: Aggregator,
    inventory: DataInventory,
    model: ValidatedModel,
    history: Sequence[TaskEntry] = (),
) -> TestCounts:
    """Score the tasks so far and, on the model's classes, the sites whose tasks are to come.

    External sites are summed apart from the others. The plan's last task measures more.
    """
    plan, task_count = inventory.plan, aggregator.task_number
    is_last = task_count == len(plan.tasks)
    sites = list(inventory.get_cohorts(plan.tasks[:task_count]))
    external_sites = list_external_sites(inventory, task_count, history)
    scopes = _build_scopes(inventory, task_count, [s for s in sites if s not in external_sites])
    external_scopes = _build_scopes(inventory, task_count, external_sites)
    upcoming = {
        site: Scope(
            evaluation=cohort,
            groups=(TestGroup(classes=tuple(ref.index for ref in cohort), is_pooled=False),),
        )
        for site, cohort in inventory.get_upcoming_cohorts(task_count).items()
    }
    rescored = _score_earlier_models(aggregator, inventory, scopes, history)
    thresholds = evidence.fit_thresholds(aggregator, inventory, model) if is_last else ()

    def score_pool(pool_scopes: dict[str, Scope]) -> _PoolScores:
        pool = _score_pool(aggregator, inventory, model, pool_scopes)
        if not (is_last and pool.counts.confusion.any()):
            return pool
        measurements = evidence.measure_pool(
            aggregator,
            inventory,
            model,
            pool_scopes,
            counts=pool.counts,
            repeat_counts=pool.repeat_counts,
            thresholds=thresholds,
        )
        return replace(pool, measurements=measurements)

    internal, external = score_pool(scopes | upcoming), score_pool(external_scopes)
    external_pool = ExternalPool(counts=external.counts, measurements=external.measurements)
    site_counts = internal.sites | external.sites
    return TestCounts(
        test={site: site_counts[site] for site in sites},
        ahead={site: site_counts[site] for site in upcoming},
        **dict(internal.counts),
        evidence=StoredEvidence(
            sizes=evidence.collect_sizes(inventory, task_count),
            grades=evidence.assign_grades(plan, plan.list_classes(task_count)),
            thresholds=thresholds,
            subgroups={a.name: tuple(a.list_groups()) for a in parse_subgroups(plan.subgroups)},
            measurements=internal.measurements,
            external=external_pool if external_sites else None,
        ),
        external_sites=external_sites,
        rescored=rescored,
    )


def list_external_sites(
    inventory: DataInventory, task_count: int, history: Sequence[TaskEntry]
) -> tuple[str, ...]:
    """List the sites of the first `task_count` tasks whose data has never influenced the model."""
    tasks = inventory.plan.tasks[:task_count]
    cohorts = inventory.get_cohorts(tasks)
    if inventory.plan.method == POOLED:
        # Every real site's task only evaluates. One that adds nothing to the pool has only tests.
        return tuple(
            site
            for site, cohort in cohorts.items()
            if not any(
                (item := inventory.get_class_inventory(site, ref.name)).train or item.val
                for ref in cohort
            )
        )
    internal = {task.site for task in tasks if not inventory.is_external(task)}
    # A site may set evaluate_only after it has contributed.
    for previous, entry in zip([None, *history], history, strict=False):
        is_unchanged = previous and np.array_equal(
            previous.knowledge.counts, entry.knowledge.counts
        )
        if not entry.task.evaluate_only and (entry.epochs or not is_unchanged):
            internal.add(entry.task.site)
    return tuple(site for site in cohorts if site not in internal)


def _score_pool(
    aggregator: Aggregator,
    inventory: DataInventory,
    model: ValidatedModel,
    scopes: dict[str, Scope],
) -> _PoolScores:
    class_count = len(model.head.bias)
    if not scopes:
        return _PoolScores({}, Counts.create_empty(class_count), np.zeros(class_count, np.int64))
    request = ScoreRequest(
        round=aggregator.create_round(scopes), encoder=model.encoder, head=model.head
    )
    sums, replies = aggregator.sum_replies(request, scopes, ScoreReply)
    pooled = {name: total.astype(np.int64) for name, total in sums.items()}
    cohorts = {site: s.evaluation for site, s in scopes.items() if s.groups[0].is_pooled}
    image_counts = inventory.sum_counts(cohorts, "test", class_count)
    row_totals = pooled["confusion"].sum(axis=1)
    if (
        any((total < 0).any() for total in pooled.values())
        or (row_totals > image_counts).any()
        or pooled["confidence"].sum() != row_totals.sum()
        or (pooled["histograms"].sum(axis=(1, 2)) > row_totals.sum()).any()
    ):
        raise InvalidSumError(scopes, "its counts do not add up to the number of images")
    sites = {
        site: _convert_reply(site, reply.groups, scopes[site], inventory, class_count)
        for site, reply in replies.items()
    }
    repeat_counts = pooled.pop("repeat_patients")
    return _PoolScores(sites, Counts(**pooled), repeat_counts)


def _score_earlier_models(
    aggregator: Aggregator,
    inventory: DataInventory,
    scopes: dict[str, Scope],
    history: Sequence[TaskEntry],
) -> dict[int, dict[str, SiteCounts]]:
    """Score its best earlier models again at each site whose images have changed.

    Later models can then be compared with them on the same images.
    """
    classes = tuple(inventory.plan.list_classes(aggregator.task_number))
    scores, floor = ScoreHistory(history), inventory.evaluation_floor
    rescored: dict[int, dict[str, SiteCounts]] = defaultdict(dict)
    for site, scope in scopes.items():
        earlier = [e for e in history if site in e.test and e.classes == classes[: len(e.classes)]]
        manifests = {classes[ref.index]: ref.manifest for ref in scope.evaluation}
        if not earlier or scores.has_same_images(earlier[-1], site, manifests):
            continue
        small = {
            ref.index
            for ref in scope.evaluation
            if 0 < inventory.get_class_inventory(site, ref.name).test_patients < floor
        }
        earlier.sort(key=lambda entry: -(compute_accuracy([entry.test[site]]) or 0))
        earlier = [e for e in earlier if can_rescore(e.test[site], scope.groups, small)]
        if not (earlier := earlier[:MAX_RESCORED_MODELS]):
            continue
        groups = select_rescored_groups([entry.test[site] for entry in earlier], scope.groups)
        site_scopes = {site: scope.model_copy(update={"groups": groups})}
        first, *others = (_extend_model(entry, len(classes)) for entry in earlier)
        request = RescoreRequest(
            round=aggregator.create_round(site_scopes), **dict(first), further_models=tuple(others)
        )
        models = aggregator.sum_replies(request, site_scopes, RescoreReply)[1][site].models
        if len(models) != len(earlier):
            raise InvalidReplyError(site, f"{len(models)} models instead of {len(earlier)}")
        for entry, group_scores in zip(earlier, models, strict=True):
            rescored[entry.number][site] = _convert_reply(
                site, group_scores, site_scopes[site], inventory, len(classes)
            )
    return dict(rescored)


def _extend_model(entry: TaskEntry, class_count: int) -> EarlierModel:
    padding = (0, class_count - len(entry.classes))
    head = Head(
        weight=np.pad(entry.head.weight, (padding, (0, 0))),
        bias=np.pad(entry.head.bias, padding, constant_values=_ABSENT_CLASS_BIAS),
    )
    return EarlierModel(encoder=entry.encoder, head=head)


def _build_scopes(
    inventory: DataInventory, task_count: int, sites: Sequence[str]
) -> dict[str, Scope]:
    """Group each site's classes by the tasks that have them, so that each task has a total."""
    tasks = inventory.plan.tasks[:task_count]
    task_sets: dict[tuple[str, int], list[int]] = defaultdict(list)
    for position, task in enumerate(tasks):
        for ref in inventory.get_cohorts([task]).get(task.site, ()) if task.lap == 1 else ():
            task_sets[task.site, ref.index].append(position)
    cohorts, training_sites = inventory.get_cohorts(tasks), inventory.get_training_cohorts(tasks)
    patient_counts: dict[tuple[str, tuple[int, ...]], dict[int, int]] = defaultdict(dict)
    for site in sites:
        for ref in cohorts[site]:
            count = inventory.get_class_inventory(site, ref.name).test_patients
            patient_counts[site, tuple(task_sets[site, ref.index])][ref.index] = count
    sizes = [
        GroupSizes(counts, site in training_sites) for (site, _), counts in patient_counts.items()
    ]
    groups: dict[str, list[TestGroup]] = defaultdict(list)
    planned = select_test_groups(sizes, inventory.evaluation_floor)
    for (site, positions), group in zip(patient_counts, planned, strict=True):
        groups[site].append(group.model_copy(update={"tasks": positions}))
    return {site: Scope(evaluation=cohorts[site], groups=tuple(groups[site])) for site in sites}


def _convert_reply(
    site: str,
    replies: Sequence[GroupScores],
    scope: Scope,
    inventory: DataInventory,
    class_count: int,
) -> SiteCounts:
    if len(replies) != len(scope.groups):
        raise InvalidReplyError(site, f"{len(replies)} groups instead of {len(scope.groups)}")
    images = {r.index: inventory.get_class_inventory(site, r.name).test for r in scope.evaluation}
    rows: dict[int, Integers] = {}
    for group, scores in zip(scope.groups, replies, strict=True):
        if scores.correct is None:
            continue
        confusion, shape = scores.confusion, (len(group.published), class_count)
        if confusion.shape != shape or confusion.dtype != np.int64:
            found = f"{confusion.dtype} of shape {confusion.shape}"
            raise InvalidReplyError(site, f"{found} instead of counts of shape {shape}")
        rows |= dict(zip(group.published, confusion, strict=True))
        if (confusion < 0).any():
            raise InvalidReplyError(site, "negative counts")
        if scores.correct > sum(images[index] for index in group.classes) or any(
            rows[i].sum() > images[i] or (rows[i].sum() < images[i] and i != group.donor)
            for i in group.published
        ):
            raise InvalidReplyError(site, "counts that do not add up to its number of images")
    return SiteCounts(
        classes=tuple(images),
        confusion=np.stack([rows.get(i, np.zeros(class_count, np.int64)) for i in images]),
        images=tuple(images.values()),
        suppressed=tuple(index for index, count in images.items() if count and index not in rows),
        groups=tuple(
            GroupCounts(classes=group.classes, correct=scores.correct)
            for group, scores in zip(scope.groups, replies, strict=True)
        ),
    )
