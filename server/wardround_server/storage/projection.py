"""A committed task as it would be with only some of its classes. Never store the result."""

from collections.abc import Collection, Sequence

from wardround_common.names import normalize_name
from wardround_common.task import Task
from wardround_common.task_types import MULTI_LABEL
from wardround_server.storage.schema import ClassManifest, ClassMeans, TaskEntry


def select_task_classes(task: Task, keys: Collection[str]) -> Task:
    """Keep the classes whose `Task.get_class_key` is in `keys`."""
    update = {
        field: tuple(name for name in getattr(task, field) if task.get_class_key(name) in keys)
        for field in ("classes", "deferred_classes")
    }
    return task.model_copy(update=update)


def select_classes(entry: TaskEntry, keys: Collection[str]) -> TaskEntry:
    """Keep and renumber the classes in `keys`. The test counts, another model's, are removed."""
    rows = [index for index, label in enumerate(entry.classes) if normalize_name(label) in keys]

    def renumber_cohort(cohort: Sequence[ClassManifest]) -> tuple[ClassManifest, ...]:
        return tuple(
            item.model_copy(update={"index": rows.index(item.index)})
            for item in cohort
            if item.index in rows
        )

    reference = entry.reference
    update = {
        "task": select_task_classes(entry.task, keys),
        "classes": tuple(entry.classes[index] for index in rows),
        "cohort": renumber_cohort(entry.cohort),
        "site_cohorts": {site: renumber_cohort(c) for site, c in entry.site_cohorts.items()},
        "head": entry.head.select_rows(rows),
        "knowledge": ClassMeans(
            **{name: None if array is None else array[rows] for name, array in entry.knowledge}
        ),
        "reference": reference and reference.model_copy(update={"means": reference.means[rows]}),
        "test": {},
        "rescored": {},
        "validation": None,
    }
    return entry.model_copy(update=update)


def select_finding(entry: TaskEntry, name: str) -> TaskEntry:
    """Return the two-class entry of a finding: absent, then present, with its test counts.

    It has no classes if the finding joined the model later.
    """
    keys = set(map(normalize_name, MULTI_LABEL.list_classes([name])))
    counts = dict(entry.findings[name]) if name in entry.findings else {}
    return select_classes(entry, keys).model_copy(update={**counts, "findings": {}})
