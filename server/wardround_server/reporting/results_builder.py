"""Compute `Results` from the ledger's task entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wardround_common import metrics
from wardround_common.errors import StorageError
from wardround_common.evidence.intervals import Interval, Proportion, compute_normal_interval
from wardround_common.plan import has_one_site_per_class
from wardround_common.plan_options import POOLED
from wardround_common.privacy_accounting import DELTA
from wardround_common.task_types import TASK_TYPES, TaskType
from wardround_server.reporting.results import (
    Privacy,
    Results,
    Scores,
    SkippedContribution,
    TaskResult,
)
from wardround_server.reporting.results_breakdowns import build_evidence, build_external_results
from wardround_server.reporting.results_entry_pools import (
    build_external_pool,
    build_headline_pool,
    list_external_sites,
    list_retired_sites,
    score_finding_pools,
)
from wardround_server.reporting.results_finding_history import FindingHistory, compute_site_score
from wardround_server.reporting.results_history import NamedCounts, ScoreHistory, list_task_classes
from wardround_server.reporting.results_pools import (
    Pool,
    compute_accuracy,
    count_images,
)
from wardround_server.storage.ledger import Ledger
from wardround_server.storage.schema import Setup, TaskEntry


@dataclass(frozen=True)
class _TaskSeries:
    """The accuracies behind A_K and forgetting, after the last of `entries`."""

    entries: Sequence[TaskEntry]
    positions: list[int]
    """The tasks that count: those of the first lap, except at external or retired sites, and
    except a pooled run's first."""
    matrix: list[list[float | None]]
    """On the latest images. It ends at the last task that is not external, with the latest row."""

    def list_drops(self) -> list[float | None]:
        drops = dict(enumerate(metrics.compute_forgetting_per_task(self.matrix)))
        return [drops.get(k) if k in self.positions else None for k in range(len(self.entries))]

    def compute_values(self) -> dict[str, float | None]:
        earlier = [k for k in self.positions if k < len(self.matrix) - 1]
        return {
            "average_accuracy": metrics.compute_mean(self.matrix[-1][k] for k in self.positions),
            "forgetting": metrics.compute_forgetting(self.matrix, earlier),
            "backward_transfer": metrics.compute_backward_transfer(self.matrix, earlier),
        }


def read_results(ledger: Ledger) -> Results:
    """Return the results of the tasks committed to `ledger`, or raise StorageError if none is."""
    setup, entries = ledger.read_setup(), ledger.read_tasks()
    if not (setup and entries):
        raise StorageError(
            f"{ledger.directory} has no committed task. Wait until its first task finishes."
        )
    return build_results(setup, entries)


def build_results(setup: Setup, entries: Sequence[TaskEntry]) -> Results:
    """Return the results of `entries`: the run's committed tasks in order, at least one."""
    matrix = [compute_task_accuracies(entries[: entry.number]) for entry in entries]
    latest, task_type = entries[-1], TASK_TYPES[setup.settings.task_type]
    history = FindingHistory(entries) if latest.thresholds else ScoreHistory(entries)
    tasks = []
    for entry in entries:
        series = _select_tasks(setup, entries[: entry.number], history, matrix)
        tasks.append(_build_task_result(entry, _score_entry(setup, series), task_type))
    # Only the latest model has intervals, so that a task's scores do not depend on later tasks.
    fields = (_describe_findings if latest.thresholds else _describe_classes)(setup, series)
    grades = latest.evidence and latest.evidence.grades
    return Results(
        **fields,
        grade_order=[latest.classes[index] for index in np.argsort(grades)] if grades else None,
        retired_sites=list_retired_sites(setup, latest),
        skipped=[
            SkippedContribution(
                site=item.site, task=item.task_number, classes=item.classes, reason=item.reason
            )
            for item in setup.skipped
        ],
        local_baseline=latest.local_baseline,
        synthetic=setup.synthetic,
        tasks_done=len(entries),
        tasks_planned=len(setup.tasks),
        classes=task_type.list_labels(latest.classes),
        accuracy_matrix=[row + [None] * (len(matrix) - len(row)) for row in matrix],
        forgetting_per_task=series.list_drops(),
        # The test for a decline does not allow for the noise of differential privacy.
        declines=[] if latest.privacy else history.find_declines(fields["per_site"]),
        # A finding's two classes come from the same sites.
        scanner_could_tell=not latest.thresholds
        and has_one_site_per_class(setup.tasks[: len(entries)]),
        sites=list(dict.fromkeys(task.site for task in setup.tasks)),
        training_images=dict(zip(latest.classes, latest.knowledge.counts.tolist(), strict=True)),
        sites_without_patient_ids=list(latest.sites_without_patient_ids),
        privacy=Privacy(
            membership_auc=latest.membership_auc,
            epsilon=latest.spent_epsilon,
            delta=DELTA if latest.privacy else None,
            epsilon_per_site=latest.privacy.spent_epsilon if latest.privacy else {},
        ),
        settings=setup.settings,
        tasks=tasks,
    )


def _describe_classes(setup: Setup, series: _TaskSeries) -> dict[str, Any]:
    """Return the fields of Results that score the latest model of a single-label run."""
    latest = series.entries[-1]
    pool = build_headline_pool(setup, latest, with_measurements=True)
    external, confusion = build_external_pool(setup, latest), pool.counts.confusion
    return {
        **dict(_compute_scores(pool, series)),
        **dict(build_evidence(pool)),
        "external": build_external_results(external) if external else None,
        "unscored_classes": [
            name for index, name in enumerate(latest.classes) if index not in pool.averaged_classes
        ],
        "confusion_matrix": confusion.tolist(),
        "suppressed_images": count_images(pool.sites.values()).total() - confusion.sum(),
    }


def _describe_findings(setup: Setup, series: _TaskSeries) -> dict[str, Any]:
    latest = series.entries[-1]
    internal = score_finding_pools(setup, latest, with_measurements=True)
    external = score_finding_pools(setup, latest, is_external=True)
    return {
        **{name: value for name, value in internal if name in Results.model_fields},
        **series.compute_values(),
        "external": external if external.findings else None,
        "unscored_classes": [n for n, item in internal.findings.items() if item.auroc is None],
    }


def _score_entry(setup: Setup, series: _TaskSeries) -> Scores:
    if not (entry := series.entries[-1]).thresholds:
        return _compute_scores(build_headline_pool(setup, entry), series)
    results = score_finding_pools(setup, entry)
    fields = {name: value for name, value in results if name in Scores.model_fields}
    return Scores(**fields, **series.compute_values())


def compute_task_accuracies(entries: Sequence[TaskEntry]) -> list[float | None]:
    """Return the accuracy of the last entry's model on the test images of each entry."""
    return [
        _compute_task_accuracy(entries[-1], entry) if entry.task.lap == 1 else None
        for entry in entries
    ]


def _compute_task_accuracy(model: TaskEntry, task: TaskEntry) -> float | None:
    site, names = task.task.site, list_task_classes(task)
    if model.thresholds:
        return compute_site_score(model, site, names)
    counts = model.test.get(site)
    return NamedCounts(counts, model.classes).compute_accuracy(names) if counts else None


def _compute_transfer(entry: TaskEntry) -> dict[str, float | None]:
    sites = (site for counts in entry.findings.values() for site in counts.test | counts.ahead)
    return {
        **{site: compute_accuracy([counts]) for site, counts in (entry.test | entry.ahead).items()},
        **{site: compute_site_score(entry, site, entry.findings) for site in dict.fromkeys(sites)},
    }


def _build_task_result(entry: TaskEntry, scores: Scores, task_type: TaskType) -> TaskResult:
    return TaskResult(
        site=entry.task.site,
        classes=task_type.list_labels(entry.classes[class_ref.index] for class_ref in entry.cohort),
        lap=entry.task.lap,
        gate=entry.gate,
        epochs=entry.epochs,
        losses=entry.losses,
        shrinkage=entry.shrinkage,
        temperature=entry.temperature,
        device=entry.device,
        version=entry.version,
        seconds=entry.seconds,
        scores=scores,
        transfer=_compute_transfer(entry),
    )


def _select_tasks(
    setup: Setup,
    entries: Sequence[TaskEntry],
    history: ScoreHistory | FindingHistory,
    matrix: metrics.AccuracyMatrix,
) -> _TaskSeries:
    external_sites = list_external_sites(setup, entries[-1])
    excluded = {*external_sites, *list_retired_sites(setup, entries[-1])}
    # The first task of a pooled run holds every site's data, and has no test images.
    start = int(setup.settings.method == POOLED)
    positions = [
        position
        for position, entry in enumerate(entries)
        if position >= start
        and entry.task.lap == 1
        and entry.task.site not in excluded
        and list_task_classes(entry).intersection(entries[-1].classes)
    ]
    last = max((k for k, e in enumerate(entries) if e.task.site not in external_sites), default=0)
    rebased = history.rebase_matrix(matrix[: len(entries)])
    return _TaskSeries(entries, positions, [*rebased[:last], rebased[-1]])


def _compute_scores(pool: Pool, series: _TaskSeries) -> Scores:
    pooled, values = pool.score_pool(), pool.estimator.compute_overall_values()
    return Scores(
        **series.compute_values(),
        accuracy=pooled.accuracy,
        majority_accuracy=pooled.majority_accuracy,
        balanced_accuracy=pooled.balanced_accuracy,
        auroc=values["auroc"],
        calibration_error=values["calibration_error"],
        per_class_auroc=pool.compute_class_aurocs(),
        per_class=pooled.per_class,
        per_site=pool.score_sites(),
        intervals=pooled.intervals | _compute_task_intervals(pool, series),
    )


def _compute_task_intervals(pool: Pool, series: _TaskSeries) -> dict[str, Interval]:
    values = series.compute_values()
    if not pool.measurements or (average := values.pop("average_accuracy")) is None:
        return {}
    patient_counts = {}
    for position in series.positions:
        entry = series.entries[position]
        names, sizes = list_task_classes(entry), pool.sizes[entry.task.site]
        patient_counts[position] = sum(
            item.patients[2] for index, item in sizes.items() if pool.classes[index] in names
        )
    scale = len(patient_counts) ** 2
    variance = sum(v["task_accuracy_sum"][0] for v in pool.measurements.site_variances.values())
    size = scale / sum(1 / count for count in patient_counts.values())
    estimate = Proportion.from_variance(average, variance / scale, size)
    intervals = {"average_accuracy": estimate.compute_interval()}
    # Each change is treated as between two independent samples of patients, which is conservative.
    change_variances = [
        2
        * max(Proportion(score, count).estimate_variance() for score in scores if score is not None)
        for position, count in patient_counts.items()
        if len(scores := [row[position] for row in series.matrix[position:]]) > 1
    ]
    for name, value in values.items():
        if value is not None:
            variance = sum(change_variances) / len(change_variances) ** 2
            intervals[name] = compute_normal_interval(value, variance, -1, 1)
    return intervals
