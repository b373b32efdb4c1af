"""Variants of a scenario: another order, or pooled data."""

import numpy as np

from wardround.simulation.partitioning import Scenario
from wardround_client.readers.case import Case, list_class_names
from wardround_client.readers.labels import rename_labels
from wardround_common.errors import ConfigError
from wardround_common.io.hashing import derive_seed
from wardround_common.names import normalize_name
from wardround_common.plan import Plan
from wardround_common.plan_options import POOLED
from wardround_common.task import Task
from wardround_common.task_types import TASK_TYPES


def with_classes_shuffled(plan: Plan, order: int) -> Plan:
    """Permute the classes across the tasks, seeded by `order`. Order 0 changes nothing."""
    names = list(dict.fromkeys(name for task in plan.tasks for name in task.classes))
    replacements = dict(
        zip(names, [names[k] for k in _make_permutation(len(names), order)], strict=True)
    )
    tasks = [{**dict(t), "classes": [replacements[name] for name in t.classes]} for t in plan.tasks]
    return plan.with_tasks(tasks)


def with_tasks_shuffled(plan: Plan, order: int) -> Plan:
    """Permute whole tasks, for sites with their own data. Evaluate-only tasks come last."""
    if not order:
        return plan
    tasks = [plan.tasks[k] for k in _make_permutation(len(plan.tasks), order)]
    return plan.with_tasks(sorted(tasks, key=lambda task: task.evaluate_only))


def make_pooled_scenario(scenario: Scenario) -> Scenario:
    """Add a site that trains on all sites' images; the original tasks only score its model."""
    plan = scenario.plan
    if POOLED in map(str.casefold, plan.sites):
        raise ConfigError(
            f"The method {POOLED} reserves the site name {POOLED!r}. Rename that site."
        )
    pool: dict[tuple[str, Case], None] = {}
    for task in plan.tasks:
        names = TASK_TYPES[plan.task_type].list_classes(task.classes)
        labels = {normalize_name(name): task.qualify_class_name(name) for name in names}
        splits = () if task.evaluate_only else ("train", "val")
        cases = [case for case in scenario.shares[task.site] if case.split in splits]
        renaming = {name: labels.get(normalize_name(name), "") for name in list_class_names(cases)}
        cases = rename_labels(cases, renaming)
        pool |= dict.fromkeys((task.site, case) for case in cases)
    internal_sites = dict.fromkeys(task.site for task in plan.tasks if not task.evaluate_only)
    tasks = [
        Task(site=POOLED, classes=tuple(plan.list_classes(len(plan.tasks)))),
        *(task.model_copy(update={"evaluate_only": True}) for task in plan.tasks),
    ]
    shares = {POOLED: [case for _, case in pool]}
    for site, share in scenario.shares.items():
        shares[site] = [case for case in share if site in internal_sites or case.split == "test"]
    update = {"task_order": "plan", "laps": None}
    return Scenario(plan.with_tasks(tasks).model_copy(update=update), shares)


def _make_permutation(count: int, order: int) -> list[int]:
    rng = np.random.default_rng(derive_seed("order", order))
    return rng.permutation(count).tolist() if order else list(range(count))
