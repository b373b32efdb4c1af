"""What each site holds: the sites' inventories, checked against the plan before training."""

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from wardround_common.errors import ConfigError
from wardround_common.names import normalize_name
from wardround_common.plan import Plan, has_one_site_per_class
from wardround_common.protocol.aggregation import SiteIdentity
from wardround_common.protocol.inventory import (
    ClassInventory,
    ClassRef,
    ClassRequest,
    Cohort,
    describe_withholding,
)
from wardround_common.protocol.messages import InventoryReply, InventoryRequest, MethodMetadata
from wardround_common.task import Task
from wardround_common.task_types import TASK_TYPES
from wardround_server.transport.site_client import InvalidReplyError, SiteClient


class NoActiveSitesError(ConfigError):
    def __init__(self) -> None:
        super().__init__("Every site in the plan is retired. Add a task at another site.")


@dataclass(frozen=True)
class DataInventory:
    plan: Plan
    replies: dict[str, InventoryReply]
    """By active site, in plan order."""
    _classes: dict[tuple[str, str], ClassInventory]

    @classmethod
    def collect(
        cls,
        plan: Plan,
        sites: SiteClient,
        class_requests: Mapping[str, Sequence[ClassRequest]],
        *,
        measure_images: bool,
    ) -> Self:
        """Ask each site of `class_requests` for its classes."""
        requests = {
            site: InventoryRequest(
                nonce=secrets.token_hex(),
                classes=tuple(site_requests),
                method=plan.method,
                settings=plan.settings,
                measure_images=measure_images,
                task_type=plan.task_type,
                epsilon=plan.epsilon,
                preprocessing=plan.preprocessing,
            )
            for site, site_requests in class_requests.items()
        }
        replies, classes = sites.call_all(requests, InventoryReply), {}
        for site, reply in replies.items():
            if len(reply.classes) != (expected_count := len(class_requests[site])):
                problem = f"{len(reply.classes)} class inventories instead of {expected_count}"
                raise InvalidReplyError(site, problem)
            for request, found in zip(class_requests[site], reply.classes, strict=True):
                if found:
                    classes[site, normalize_name(request.name)] = found
        return cls(plan, replies, classes)

    def with_plan(self, plan: Plan) -> Self:
        """Return the inventory of the resolved `plan`, which may have fewer sites."""
        replies = {site: self.replies[site] for site in plan.sites if site in self.replies}
        if not replies:
            raise NoActiveSitesError
        return replace(self, plan=plan, replies=replies)

    @property
    def internal_replies(self) -> list[InventoryReply]:
        """Those of the sites that may influence the model, or all if no such site is active."""
        sites = self.get_validation_cohorts(self.plan.tasks) or self.replies
        return [self.replies[site] for site in sites]

    @property
    def validation_floor(self) -> int:
        """The strictest `evaluation_floor` among the sites that validate."""
        return max(reply.evaluation_floor for reply in self.internal_replies)

    @property
    def method(self) -> MethodMetadata:
        return next(iter(self.replies.values())).method

    @property
    def identities(self) -> dict[str, SiteIdentity]:
        return {site: reply.identity for site, reply in self.replies.items()}

    @property
    def evaluation_floor(self) -> int:
        """The strictest among the sites."""
        return max(reply.evaluation_floor for reply in self.replies.values())

    def has_class(self, site: str, name: str) -> bool:
        return (site, normalize_name(name)) in self._classes

    def get_class_inventory(self, site: str, name: str) -> ClassInventory:
        return self._classes[site, normalize_name(name)]

    def get_cohorts(self, tasks: Sequence[Task]) -> dict[str, Cohort]:
        """Return each active site's classes in `tasks`, once each, in plan order.

        A task's deferred class is included if another of `tasks` brings it to the model.
        """
        class_refs: dict[str, dict[int, ClassRef]] = defaultdict(dict)
        keys = {task.get_class_key(name) for task in tasks for name in task.classes}
        for task in tasks:
            for name in task.all_classes:
                if task.get_class_key(name) not in keys or not self.has_class(task.site, name):
                    continue
                index = self.plan.get_class_index(task, name)
                manifest = self.get_class_inventory(task.site, name).manifest
                class_ref = ClassRef(name=name, index=index, manifest=manifest)
                class_refs[task.site].setdefault(index, class_ref)
        return {site: tuple(by_index.values()) for site, by_index in class_refs.items()}

    def get_upcoming_cohorts(self, task_count: int) -> dict[str, Cohort]:
        """Return the classes of the first `task_count` tasks, at sites with only later tasks."""
        visited = {task.site for task in self.plan.tasks[:task_count]}
        class_count = len(self.plan.list_classes(task_count))
        later_tasks = [task for task in self.plan.tasks[task_count:] if task.site not in visited]
        cohorts = {
            site: tuple(class_ref for class_ref in cohort if class_ref.index < class_count)
            for site, cohort in self.get_cohorts(later_tasks).items()
        }
        return {site: cohort for site, cohort in cohorts.items() if cohort}

    def get_training_cohorts(self, tasks: Sequence[Task]) -> dict[str, Cohort]:
        """As `get_cohorts`, without the tasks and classes that are only evaluated."""
        tasks = [task.model_copy(update={"deferred_classes": ()}) for task in tasks]
        cohorts = {
            site: tuple(ref for ref in cohort if self.get_class_inventory(site, ref.name).train)
            for site, cohort in self.get_validation_cohorts(tasks).items()
        }
        return {site: cohort for site, cohort in cohorts.items() if cohort}

    def get_validation_cohorts(self, tasks: Sequence[Task]) -> dict[str, Cohort]:
        """As `get_cohorts`, without external sites, which must not influence the model."""
        return self.get_cohorts([task for task in tasks if not self.is_external(task)])

    def is_external(self, task: Task) -> bool:
        """Whether the plan or the site's own site.toml sets evaluate_only."""
        held = (self._classes.get((task.site, normalize_name(name))) for name in task.classes[:1])
        return task.evaluate_only or any(item and item.withheld == "evaluate-only" for item in held)

    def count_training_images(self, site: str, cohort: Cohort) -> int:
        """Where classes overlap, this is the count of the finding that is known most often."""
        counts = ((ref.index, self.get_class_inventory(site, ref.name).train) for ref in cohort)
        return TASK_TYPES[self.plan.task_type].count_cases(counts)

    def sum_counts(self, cohorts: dict[str, Cohort], field: str, class_count: int) -> list[int]:
        """Sum a count of ClassInventory, such as "train", over sites, by class index."""
        totals = [0] * class_count
        for site, cohort in cohorts.items():
            for ref in cohort:
                totals[ref.index] += getattr(self.get_class_inventory(site, ref.name), field)
        return totals

    def list_unvalidated_classes(self, tasks: Sequence[Task]) -> list[str]:
        """Return the classes of `tasks`, a prefix of the plan, that validation cannot score."""
        names = self.plan.list_classes(len(tasks))
        counts = self.sum_counts(self.get_validation_cohorts(tasks), "val_patients", len(names))
        if self.plan.task_type == "multi-label":
            # Findings do not compete, so the gate needs only one that it can measure.
            is_measured = max(map(min, counts[::2], counts[1::2])) >= self.validation_floor
            return [] if is_measured else names[1::2]
        if max(counts) < self.validation_floor:
            return names
        return [name for name, count in zip(names, counts, strict=True) if not count]

    def collect_warnings(self) -> list[str]:
        """Describe what the sites' policies exclude, and what will inflate the scores."""
        warnings = [
            f"Site {site} has {kind} in more than one of train, val and test: {count}."
            for site, reply in self.replies.items()
            for kind, count in reply.overlaps.items()
        ]
        if self.plan.task_type == "single-label" and has_one_site_per_class(self.plan.tasks):
            warnings.append(
                "Each class comes from one site, so the model could score well by recognising the "
                "scanner. Share a class between sites, or add a site that only evaluates."
            )
        return warnings + [
            f"At site {site}, the class {class_ref.name!r} is {reason}."
            for site, cohort in self.get_cohorts(self.plan.tasks).items()
            for class_ref in cohort
            if (reason := self.describe_withholding(site, class_ref.name))
        ]

    def describe_withholding(self, site: str, name: str) -> str:
        return describe_withholding(self.get_class_inventory(site, name), self.replies[site].floor)
