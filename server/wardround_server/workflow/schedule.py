"""Match a plan's tasks to the ledger: which are committed, and which are still to run."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from wardround_common.names import normalize_name
from wardround_common.plan import Plan
from wardround_common.protocol.inventory import ClassRequest
from wardround_common.task import Task
from wardround_server.aggregation.data_inventory import NoActiveSitesError
from wardround_server.storage.history import UsedManifest, list_entry_manifests
from wardround_server.storage.schema import Setup, TaskEntry, TaskKey
from wardround_server.workflow.run_config import describe_task, make_resume_error


class PlannedTask(NamedTuple):
    key: TaskKey
    task: Task


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    """As the user wrote it."""
    committed: tuple[Task, ...]
    """As the ledger has them, without the classes that the plan drops."""
    pending: tuple[PlannedTask, ...]
    """Of the first lap. Later laps use the same images, so they need no inventory of their own."""
    excluded: tuple[Task, ...]
    """The tasks that were skipped, or whose site retired first."""
    retired: Collection[str]

    @classmethod
    def from_ledger(
        cls, plan: Plan, setup: Setup | None, entries: Sequence[TaskEntry], retired: Collection[str]
    ) -> Self:
        """Raise ConfigError if the plan contradicts a committed task."""
        skipped = {item.key for item in setup.skipped} if setup else set()
        planned = _assign_keys(plan.tasks)
        remaining = [item for item in planned if item.key not in skipped]
        committed = tuple(plan.remove_dropped_classes(entry.task) for entry in entries)
        postponed, changes = setup.postponed if setup else (), []
        first_lap = [(number, task) for number, task in enumerate(committed, 1) if task.lap == 1]
        for number, task in first_lap:
            for item in remaining:
                is_match = _is_resolution(plan, item.task, task)
                is_movable = item.key in postponed or item.task.site in retired
                if is_match or not (is_movable or plan.task_order == "auto"):
                    remaining.remove(item)
                    current = None if is_match else describe_task(item.task)
                    break
            else:
                current = "gone"
            if current:
                changes.append(f"task {number} was {describe_task(task)} and is now {current}")
        if changes:
            raise make_resume_error(changes)
        pending = tuple(item for item in remaining if item.task.site not in retired)
        excluded = tuple(
            item.task for item in planned if item.key in skipped or item.task.site in retired
        )
        return cls(plan, committed, pending, excluded, retired)

    def to_plan(self) -> Plan:
        """Return the plan of the committed and the pending tasks, the latter not yet resolved."""
        tasks = [*self.committed, *(item.task for item in self.pending)]
        if all(task.site in self.retired for task in tasks):
            raise NoActiveSitesError
        return self.plan.with_tasks(tasks)

    def build_class_requests(
        self, pinned: Sequence[TaskEntry], rolled_back: Iterable[UsedManifest]
    ) -> dict[str, list[ClassRequest]]:
        """Ask each active site for its classes. `pinned` tasks keep their images."""
        histories: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for item in (*rolled_back, *(m for entry in pinned for m in list_entry_manifests(entry))):
            histories[item.site, normalize_name(item.name)][item.manifest] = None
        # A deferred class is in no task's own cohort, so it keeps the images last evaluated.
        cohorts = [item for entry in pinned for item in entry.site_cohorts.items()]
        cohorts += [(entry.task.site, entry.cohort) for entry in pinned]
        latest = {
            (site, normalize_name(item.name)): item.manifest
            for site, cohort in cohorts
            for item in cohort
        }
        tasks = [*self.committed, *(item.task for item in self.pending)]
        requests: dict[str, dict[str, ClassRequest]] = {
            task.site: {} for task in tasks if task.site not in self.retired
        }
        for position, task in enumerate(tasks):
            is_committed = position < len(self.committed)
            names = task.all_classes if is_committed else self.plan.list_candidate_classes(task)
            for name in names if task.site in requests else ():
                key = (task.site, normalize_name(name))
                requests[task.site][key[1]] = ClassRequest(
                    name=name,
                    pinned=latest.get(key),
                    history=tuple(histories[key]),
                    renew=position >= len(pinned),
                )
        # Sorted, so that a resumed run asks for the same list.
        return {
            site: [by_name[key] for key in sorted(by_name)] for site, by_name in requests.items()
        }


def _assign_keys(tasks: Sequence[Task]) -> list[PlannedTask]:
    counts: Counter[str] = Counter()
    planned = []
    for task in tasks:
        planned.append(PlannedTask(TaskKey(site=task.site, index=counts[task.site]), task))
        counts[task.site] += 1
    return planned


def _is_resolution(plan: Plan, planned: Task, resolved: Task) -> bool:
    """Whether `resolved` is `planned`, with the classes that the data allowed at the time."""
    if planned.classes:
        names = plan.remove_dropped_classes(planned).classes
        if tuple(n for n in names if n not in resolved.deferred_classes) != resolved.classes:
            return False
    class_fields = {"classes", "deferred_classes"}
    return planned.model_dump(exclude=class_fields) == resolved.model_dump(exclude=class_fields)
