"""The check of a site's contribution against the other sites' data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from wardround_common.errors import DataError, format_list
from wardround_common.models.head import Head
from wardround_common.protocol.inventory import Cohort
from wardround_common.protocol.quality_control import (
    HarmCheckReply,
    HarmCheckRequest,
    LabelCheckReply,
    LabelCheckRequest,
)
from wardround_common.task import Task
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.schema import TaskEntry
from wardround_server.transport.site_client import InvalidReplyError, SiteClient
from wardround_server.workflow.validation import ValidatedModel


class ContributionRejectedError(DataError):
    """A task's data conflicts with the other sites' data. Nothing was committed or stored."""

    def __init__(self, site: str, task_number: int, message: str) -> None:
        super().__init__(message)
        self.site, self.task_number = site, task_number


@dataclass(frozen=True)
class ContributionCheck:
    """Checks `task`, which trains on `cohort` and follows a non-empty `history`."""

    sites: SiteClient
    inventory: DataInventory
    history: Sequence[TaskEntry]
    task: Task
    cohort: Cohort

    def check_labels(self) -> None:
        """Raise ContributionRejectedError if the site's labels contradict the committed model."""
        site, cohort = self.task.site, self._select_known_classes(self.cohort)
        if len(cohort) < 2:
            return
        request = LabelCheckRequest(
            task=self._number,
            encoder=self.history[-1].encoder,
            head=self._previous_head,
            cohort=cohort,
        )
        if not (pairs := self.sites.call(site, request, LabelCheckReply).swapped_pairs):
            return
        names = [" and ".join(self._format_classes(site, pair, cohort)) for pair in pairs]
        sources = self._list_sources({index for pair in pairs for index in pair})
        raise self._make_error(
            f"the classes {format_list(names, separator='; ')} look swapped between {site} and "
            f"the earlier data of {format_list(sources)}. The data cannot show which side is "
            "right: check these labels on both."
        )

    def check_harm(self, model: ValidatedModel) -> None:
        """Raise ContributionRejectedError if `model` is worse at another site beyond noise."""
        if len(self._previous_head.bias) < 2:  # A model of one class is correct by construction.
            return
        cohorts = self.inventory.get_validation_cohorts([entry.task for entry in self.history])
        requests = {
            site: HarmCheckRequest(
                task=self._number,
                encoder=model.encoder,
                head=model.head,
                cohort=known_classes,
                previous_encoder=self.history[-1].encoder,
                previous_head=self._previous_head,
                shared_classes=tuple(class_ref.index for class_ref in self.cohort),
            )
            for site, cohort in cohorts.items()
            if site != self.task.site and (known_classes := self._select_known_classes(cohort))
        }
        harms = {
            site: self._format_classes(site, reply.harmed_classes, requests[site].cohort)
            for site, reply in self.sites.call_all(requests, HarmCheckReply).items()
            if reply.harmed_classes
        }
        if harms:
            details = [f"{format_list(names)} at {site}" for site, names in harms.items()]
            raise self._make_error(
                "adding it lowers validation accuracy beyond noise on "
                f"{format_list(details, separator='; ')}. The sites' data conflict, and either "
                f"side may be right: check the labels at {format_list([self.task.site, *harms])}."
            )

    @property
    def _number(self) -> int:
        return len(self.history) + 1

    @cached_property
    def _classes(self) -> list[str]:
        return self.inventory.plan.list_classes(self._number)

    @cached_property
    def _previous_head(self) -> Head:
        """The committed head, with the rows of the classes that the plan still has."""
        entry = self.history[-1]
        rows = [entry.classes.index(name) for name in self._classes if name in entry.classes]
        return entry.head.select_rows(rows)

    def _select_known_classes(self, cohort: Cohort) -> Cohort:
        return tuple(ref for ref in cohort if ref.index < len(self._previous_head.bias))

    def _list_sources(self, indices: Collection[int]) -> list[str]:
        """List the sites whose training data the committed model has of these classes."""
        cohorts = self.inventory.get_training_cohorts([entry.task for entry in self.history])
        sources = [s for s, cohort in cohorts.items() if any(r.index in indices for r in cohort)]
        return sources or ["a retired site"]

    def _format_classes(self, site: str, indices: Sequence[int], cohort: Cohort) -> list[str]:
        if not set(indices) <= (expected := {class_ref.index for class_ref in cohort}):
            problem = f"the class indices {list(indices)} instead of some of {sorted(expected)}"
            raise InvalidReplyError(site, problem)
        return [repr(self._classes[index]) for index in indices]

    def _make_error(self, reason: str) -> ContributionRejectedError:
        message = f"Task {self._number} at {self.task.site} was not committed: {reason}"
        return ContributionRejectedError(self.task.site, self._number, message)
