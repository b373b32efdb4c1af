"""Check and score a multi-label model as one two-class model for each finding.

So a finding gets the cell suppression, intervals, subgroups and checks of any other model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from wardround_common.names import normalize_name
from wardround_common.task import Task
from wardround_common.task_types import MULTI_LABEL, PRESENT
from wardround_server.aggregation.aggregator import Aggregator
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.projection import select_finding, select_task_classes
from wardround_server.storage.schema import FindingCounts, TaskEntry
from wardround_server.transport.site_client import SiteClient
from wardround_server.workflow.contribution_check import ContributionCheck
from wardround_server.workflow.scoring import score_model
from wardround_server.workflow.validation import ValidatedModel


@dataclass(frozen=True)
class FindingView:
    """A run as it would be with only one finding's two classes. Task numbers are unchanged."""

    name: str
    rows: list[int]
    inventory: DataInventory
    history: list[TaskEntry]

    def select_model(self, model: ValidatedModel) -> ValidatedModel:
        return replace(model, head=model.head.select_rows(self.rows))


def iter_finding_views(
    inventory: DataInventory, history: Sequence[TaskEntry]
) -> Iterator[FindingView]:
    """Yield a view of each finding that the model has in the task that follows `history`."""
    plan = inventory.plan
    classes = plan.list_classes(len(history) + 1)
    options = plan.model_copy(update={"target_sensitivity": {}})
    for rows in MULTI_LABEL.group_classes(len(classes)).tolist():
        keys, name = {normalize_name(classes[row]) for row in rows}, classes[rows[PRESENT]]
        tasks = [select_task_classes(_mark_external(inventory, task), keys) for task in plan.tasks]
        finding_inventory = replace(inventory, plan=options.with_tasks(tasks))
        yield FindingView(name, rows, finding_inventory, [select_finding(e, name) for e in history])


def score_findings(
    aggregator: Aggregator,
    inventory: DataInventory,
    model: ValidatedModel,
    history: Sequence[TaskEntry],
) -> dict[str, FindingCounts]:
    return {
        view.name: FindingCounts(
            **vars(score_model(aggregator, view.inventory, view.select_model(model), view.history))
        )
        for view in iter_finding_views(inventory, history)
    }


class FindingChecks:
    """A `ContributionCheck` of each finding, for the task that follows `history`."""

    def __init__(
        self, sites: SiteClient, inventory: DataInventory, history: Sequence[TaskEntry]
    ) -> None:
        self._checks = []
        for view in iter_finding_views(inventory, history):
            task = view.inventory.plan.tasks[len(history)]
            cohort = view.inventory.get_training_cohorts([task]).get(task.site, ())
            check = ContributionCheck(sites, view.inventory, view.history, task, cohort)
            self._checks.append((view, check))

    def check_labels(self) -> None:
        for _, check in self._checks:
            check.check_labels()

    def check_harm(self, model: ValidatedModel) -> None:
        for view, check in self._checks:
            # A new threshold trades sensitivity for specificity, so only their mean is compared.
            replace(check, cohort=()).check_harm(view.select_model(model))


def _mark_external(inventory: DataInventory, task: Task) -> Task:
    """A site's own evaluate_only shows only in its classes, of which a view may have none."""
    return task.model_copy(update={"evaluate_only": inventory.is_external(task)})
