"""The committed tasks as the next task must see them, when the plan drops a class."""

from collections.abc import Sequence

from wardround_common.errors import ConfigError, format_list
from wardround_common.names import normalize_name
from wardround_common.plan import Plan
from wardround_server.storage.projection import select_classes
from wardround_server.storage.schema import TaskEntry


def remove_dropped_classes(plan: Plan, entries: Sequence[TaskEntry]) -> list[TaskEntry]:
    """Remove the dropped classes from each entry's model, and renumber the others.

    A changed entry loses its test counts, which are another model's. Do not store the result.

    Raises:
        ConfigError: The plan has a class that an earlier `drop_classes` removed from the model.
    """
    if not entries:
        return []
    model_labels = set(map(normalize_name, entries[-1].classes))
    expected = plan.list_classes(len(entries))
    if lost := [label for label in expected if normalize_name(label) not in model_labels]:
        raise ConfigError(
            f"The model has already dropped {format_list(lost)}. Keep it in drop_classes, or "
            "return to a task before the drop with: wardround coordinator rollback"
        )
    if plan.epsilon and (labels := list_pending_drops(plan, entries)):
        raise ConfigError(
            f"With epsilon, {format_list(labels)} cannot be dropped: the stored noisy statistics "
            "sum over all classes. Remove it from drop_classes, or roll back to before its task."
        )
    return [_remove_rows(plan, entry) for entry in entries]


def list_pending_drops(plan: Plan, entries: Sequence[TaskEntry]) -> list[str]:
    """List the dropped classes that the latest model still has."""
    return [label for entry in entries[-1:] for label in entry.classes if plan.is_dropped(label)]


def _remove_rows(plan: Plan, entry: TaskEntry) -> TaskEntry:
    if not any(map(plan.is_dropped, entry.classes)):
        return entry
    labels = (*entry.classes, *map(entry.task.get_class_key, entry.task.deferred_classes))
    keys = {normalize_name(label) for label in labels if not plan.is_dropped(label)}
    thresholds = {n: item for n, item in entry.thresholds.items() if not plan.is_dropped(n)}
    return select_classes(entry, keys).model_copy(update={"thresholds": thresholds})
