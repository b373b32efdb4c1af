"""Give the pending tasks their classes and their order, from what the sites hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wardround_common.errors import DataError, format_list
from wardround_common.names import normalize_name
from wardround_common.plan import Plan
from wardround_common.task import Task
from wardround_common.task_types import TASK_TYPES
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.schema import TaskKey
from wardround_server.workflow.laps import list_pending_repeats
from wardround_server.workflow.schedule import PlannedTask, Schedule


@dataclass(frozen=True)
class Resolution:
    plan: Plan
    """Every task lists its classes, and no class precedes the task that supplies it."""
    keys: dict[int, TaskKey]
    """Of the first lap's pending tasks, by task number."""
    postponed: tuple[TaskKey, ...]
    warnings: tuple[str, ...]


def resolve_tasks(schedule: Schedule, inventory: DataInventory) -> Resolution:
    """Resolve the schedule. Equal inventories give equal tasks, wherever the run resumes.

    Raises:
        DataError: The sites' data cannot serve the plan. It lists every cause.
    """
    queue = [
        PlannedTask(key, _select_held_classes(schedule.plan, inventory, task))
        for key, task in schedule.pending
    ]
    if schedule.plan.task_order == "auto":
        queue.sort(key=lambda item: _get_priority(inventory, item))
    tasks, keys = list(schedule.committed), {}
    model_labels = {task.get_class_key(name) for task in tasks for name in task.classes}
    postponed: dict[TaskKey, None] = {}
    while found := _find_runnable_task(queue, inventory, model_labels):
        position, task = found
        postponed |= dict.fromkeys(item.key for item in queue[:position])
        tasks.append(task)
        keys[len(tasks)] = queue.pop(position).key
        model_labels.update(map(task.get_class_key, task.classes))
    postponed |= dict.fromkeys(item.key for item in queue)
    problems = [
        *_iter_missing_classes(schedule, inventory),
        *_iter_unsupplied_classes(schedule, inventory, model_labels),
    ]
    if not problems and not model_labels:
        problems.append("No site can supply any class of the plan. Add images, or another site.")
    if problems:
        raise DataError(format_list(list(dict.fromkeys(problems)), separator="\n", max_items=50))
    warnings = [
        f"The task at {item.task.site} is left out, as no site supplies any of its classes."
        for item in queue
    ]
    warnings += _describe_waiting_classes(schedule.plan, tasks)
    tasks += list_pending_repeats(inventory, tasks)
    return Resolution(schedule.plan.with_tasks(tasks), keys, tuple(postponed), tuple(warnings))


def _select_held_classes(plan: Plan, inventory: DataInventory, task: Task) -> Task:
    names = [n for n in plan.list_candidate_classes(task) if inventory.has_class(task.site, n)]
    return task.model_copy(update={"classes": tuple(names)})


def _count_supplied_images(inventory: DataInventory, task: Task, name: str) -> int:
    return 0 if task.evaluate_only else inventory.get_class_inventory(task.site, name).train


def _can_add_class(inventory: DataInventory, task: Task, name: str) -> bool:
    """A finding's two classes join the model together."""
    task_type = TASK_TYPES[inventory.plan.task_type]
    return all(
        other in task.classes and _count_supplied_images(inventory, task, other)
        for other in task_type.list_classes([task_type.get_label(name)])
    )


def _get_priority(inventory: DataInventory, item: PlannedTask) -> tuple[bool, int, int, int]:
    """Visit every site before any is revisited: most classes first, then most images."""
    counts = [_count_supplied_images(inventory, item.task, name) for name in item.task.classes]
    return not any(counts), item.key.index, -sum(map(bool, counts)), -sum(counts)


def _find_runnable_task(
    queue: Sequence[PlannedTask], inventory: DataInventory, model_labels: set[str]
) -> tuple[int, Task] | None:
    """Return the first task that supplies a class or shares one with the model, resolved."""
    for position, (_, task) in enumerate(queue):
        names = tuple(
            name
            for name in task.classes
            if task.get_class_key(name) in model_labels or _can_add_class(inventory, task, name)
        )
        if names:
            deferred = tuple(name for name in task.classes if name not in names)
            return position, task.model_copy(
                update={"classes": names, "deferred_classes": deferred}
            )
    return None


def _iter_missing_classes(schedule: Schedule, inventory: DataInventory) -> Iterator[str]:
    plan, advice = schedule.plan, "spelling in the plan against the site's labels"
    for task in (*schedule.committed, *(item.task for item in schedule.pending)):
        names = plan.remove_dropped_classes(task).classes
        for name in names if task.site in inventory.replies else ():
            if not inventory.has_class(task.site, name):
                yield f"Site {task.site} has no images of class {name!r}. Check its {advice}."
    for _, task in schedule.pending:
        if not task.classes and not _select_held_classes(plan, inventory, task).classes:
            yield f"Site {task.site} has none of the plan's classes. Check their {advice}."


def _iter_unsupplied_classes(
    schedule: Schedule, inventory: DataInventory, model_labels: set[str]
) -> Iterator[str]:
    """A class may go unsupplied if it is top-level, or if an excluded task had it."""
    plan = schedule.plan
    top_level = set(map(normalize_name, plan.classes))
    allowed = model_labels | {t.get_class_key(n) for t in schedule.excluded for n in t.classes}
    for _, task in schedule.pending:
        for name in _select_held_classes(plan, inventory, task).classes:
            is_allowed = task.get_class_key(name) in allowed or normalize_name(name) in top_level
            if not (is_allowed or _count_supplied_images(inventory, task, name)):
                reason = inventory.describe_withholding(task.site, name) or "only evaluated"
                yield (
                    f"At site {task.site}, the class {name!r} is {reason}, and no other task "
                    "supplies it. Add images or a site that has it, or remove it from the task."
                )


def _describe_waiting_classes(plan: Plan, tasks: Sequence[Task]) -> list[str]:
    """Say when each deferred or top-level class joins the model, unless nothing delays it."""
    suppliers: dict[str, str] = {}
    for number, task in enumerate(tasks, 1):
        for name in task.classes:
            suppliers.setdefault(task.get_class_key(name), f"task {number}, at {task.site}")
    waiting = {
        task.get_class_key(name): task.qualify_class_name(name)
        for task in tasks
        for name in task.deferred_classes
    }
    seen = {normalize_name(name) for task in tasks for name in task.all_classes}
    seen.update(map(normalize_name, plan.drop_classes))
    waiting |= {key: name for name in plan.classes if (key := normalize_name(name)) not in seen}
    return [
        f"The class {label!r} joins the model with {suppliers[key]}, the first site to supply it."
        if key in suppliers
        else f"The class {label!r} is not in the model, as no site can supply it yet."
        for key, label in waiting.items()
    ]
