"""The pools of sites of one committed task: those that train, and the external ones."""

from dataclasses import replace

import numpy as np

from wardround_common.evidence.predictions import Counts
from wardround_common.plan_options import POOLED
from wardround_common.task_types import PRESENT
from wardround_server.reporting.results import ExternalResults
from wardround_server.reporting.results_breakdowns import build_external_results
from wardround_server.reporting.results_findings import ScoredFinding, merge_findings
from wardround_server.reporting.results_pools import Pool, count_images, sum_confusion
from wardround_server.storage.evidence import StoredEvidence
from wardround_server.storage.projection import select_finding
from wardround_server.storage.schema import Setup, SiteCounts, TaskEntry


def list_external_sites(setup: Setup, entry: TaskEntry) -> list[str]:
    if entry.findings:
        by_finding = (counts.external_sites or () for counts in entry.findings.values())
        return list(dict.fromkeys(site for sites in by_finding for site in sites))
    if entry.external_sites is not None:
        return [site for site in entry.external_sites if site in entry.test]
    training_sites = {task.site for task in setup.tasks[: entry.number] if not task.evaluate_only}
    is_pooled = setup.settings.method == POOLED
    return [site for site in entry.test if site not in training_sites and not is_pooled]


def list_retired_sites(setup: Setup, entry: TaskEntry) -> list[str]:
    visited = dict.fromkeys(task.site for task in setup.tasks[: entry.number])
    scored = set(entry.scored_sites)
    return [site for site in visited if scored and site not in scored]


def _sum_site_counts(entry: TaskEntry, sites: dict[str, SiteCounts]) -> Counts:
    confusion = sum_confusion(len(entry.classes), sites.values())
    return Counts.create_empty(len(entry.classes)).model_copy(update={"confusion": confusion})


def build_headline_pool(setup: Setup, entry: TaskEntry, *, with_measurements: bool = False) -> Pool:
    external_sites, all_indices = list_external_sites(setup, entry), range(len(entry.classes))
    sites = {site: counts for site, counts in entry.test.items() if site not in external_sites}
    if entry.confusion is None and external_sites:
        # The stored histograms include the external sites, and cannot be separated.
        counts = _sum_site_counts(entry, sites)
    else:
        confusion = entry.confusion
        if confusion is None:
            confusion = sum_confusion(len(entry.classes), sites.values())
        counts = Counts(
            confusion=confusion, histograms=entry.histograms, confidence=entry.confidence
        )
    has_retired = list_retired_sites(setup, entry)
    evidence = entry.evidence or StoredEvidence(sizes={}, grades=None)
    return Pool(
        classes=entry.classes,
        sites=sites,
        counts=counts,
        class_indices=all_indices,
        averaged_classes=sorted(+count_images(sites.values())) if has_retired else all_indices,
        sizes=evidence.sizes,
        grades=evidence.grades,
        thresholds=evidence.thresholds,
        subgroups=evidence.subgroups,
        measurements=evidence.measurements if with_measurements else None,
    )


def build_external_pool(setup: Setup, entry: TaskEntry) -> Pool | None:
    if not (sites := {site: entry.test[site] for site in list_external_sites(setup, entry)}):
        return None
    stored = entry.evidence and entry.evidence.external
    counts = stored.counts if stored else _sum_site_counts(entry, sites)
    return replace(
        build_headline_pool(setup, entry),
        sites=sites,
        counts=counts,
        class_indices=sorted(count_images(sites.values())),
        averaged_classes=np.flatnonzero(counts.confusion.sum(axis=1)).tolist(),
        measurements=stored.measurements if stored else None,
    )


def score_finding_pools(
    setup: Setup, entry: TaskEntry, *, is_external: bool = False, with_measurements: bool = False
) -> ExternalResults:
    """Score each finding of a multi-label model at the internal or the external sites."""
    findings = []
    for name, threshold in entry.thresholds.items() if entry.findings else ():
        view = select_finding(entry, name)
        pool = (
            build_external_pool(setup, view)
            if is_external
            else build_headline_pool(setup, view, with_measurements=with_measurements)
        )
        if pool:
            histogram = pool.counts.histograms[PRESENT]
            pool = replace(pool, averaged_classes=range(2))
            findings.append(ScoredFinding(name, build_external_results(pool), histogram, threshold))
    return merge_findings(findings)
