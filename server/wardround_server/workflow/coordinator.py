"""Run a plan, resuming from its ledger."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from wardround_common.errors import ConfigError, format_list
from wardround_common.io.hashing import hash_bytes
from wardround_common.plan import Plan
from wardround_common.plan_options import FEDAVG, POOLED
from wardround_common.protocol.base import EmptyReply
from wardround_common.protocol.messages import PrepareRequest, SaveModelRequest
from wardround_common.task_types import TASK_TYPES
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.cancellation import CancellationToken
from wardround_server.reporting.results import Results
from wardround_server.reporting.status_tracker import StatusTracker
from wardround_server.storage.history import open_history
from wardround_server.storage.ledger import Ledger
from wardround_server.storage.schema import Rejection, Setup, TaskEntry, TaskKey
from wardround_server.transport.site_client import SiteClient, SiteDataChangedError, Transport
from wardround_server.views import outputs
from wardround_server.workflow import changes, dropped_classes
from wardround_server.workflow.contribution_check import ContributionRejectedError
from wardround_server.workflow.fedavg_task_runner import FedAvgTaskRunner
from wardround_server.workflow.model_selection import describe_decision
from wardround_server.workflow.private_task_runner import PrivateTaskRunner
from wardround_server.workflow.run_config import resolve_setup
from wardround_server.workflow.schedule import Schedule
from wardround_server.workflow.site_reports import get_baseline_cohorts
from wardround_server.workflow.task_resolution import Resolution, resolve_tasks
from wardround_server.workflow.task_runner import TaskRunner

# The minimum time between inventories, in case a site's data keeps changing.
_INVENTORY_INTERVAL_S = 2


def run_plan(
    plan: Plan,
    ledger: Ledger,
    transport: Transport,
    tracker: StatusTracker,
    *,
    is_deployment: bool = False,
    retired: Collection[str] = (),
    cancellation: CancellationToken | None = None,
) -> Results:
    """Run the tasks that are not yet committed, and write the model and results after each.

    A deployment waits out its sites' transient errors, and lets their data change.

    Raises:
        ContributionRejectedError: In a deployment, a task needs the operator's decision. A
            simulation skips such a task.
    """
    if is_deployment and plan.method == POOLED:
        raise ConfigError("Real sites cannot pool their images. Use `wardround simulate`.")
    cancellation = cancellation or CancellationToken()
    sites = SiteClient(
        transport,
        ledger.weights,
        tracker,
        retry_transient_errors=is_deployment,
        cancellation=cancellation,
    )
    runner = _PlanRunner(plan.expand_labels(), ledger, sites, tracker, is_deployment, retired)
    while True:
        retry_time = time.monotonic() + _INVENTORY_INTERVAL_S
        try:
            results = runner.run()
        except SiteDataChangedError as error:
            runner.report_data_change(error)
            time.sleep(max(0, retry_time - time.monotonic()))
        except ContributionRejectedError:
            if is_deployment or not (rejection := changes.read_rejection(ledger)):
                raise
            tracker.on_change(changes.skip_contribution(ledger, rejection))
        else:
            tracker.set_run_state("finished", "Every task in the plan is done.")
            return results


@dataclass(frozen=True)
class _PlanRunner:
    """Each call of `run` takes an inventory and resumes from the ledger."""

    plan: Plan
    ledger: Ledger
    sites: SiteClient
    tracker: StatusTracker
    is_deployment: bool
    retired: Collection[str]
    _reported: set[str] = field(default_factory=set)

    def run(self) -> Results:
        ledger, tracker = self.ledger, self.tracker
        ledger.set_note("rejection", None)
        previous, entries = ledger.read_setup(), ledger.read_tasks()
        schedule = Schedule.from_ledger(self.plan, previous, entries, self.retired)
        plan_digest = hash_bytes(self.plan.model_dump_json().encode())
        # A finished deployment does not need its sites to be online.
        if self.is_deployment and previous and ledger.get_note("delivered") == plan_digest:
            tracker.begin_run(self.plan.with_tasks(schedule.committed), entries)
            return outputs.publish_outputs(ledger, previous, entries)
        inventory, resolution = self._fetch_inventory(schedule, entries)
        setup = self._record_setup(inventory, resolution, previous, entries)
        if len(entries) == len(setup.tasks) and self._reopen_unscored_task(setup, entries):
            return self.run()
        tracker.on_event(_describe_start(setup, len(entries)))
        if len(entries) < len(setup.tasks):
            tracker.on_step("Reading images")
            _prepare_sites(self.sites, inventory, setup, len(entries))
        used_weights = ledger.list_used_weights()
        while len(entries) < len(setup.tasks):
            key = resolution.keys.get(len(entries) + 1)
            entries.append(self._run_task(inventory, setup, entries, key))
            used_weights.update(entries[-1].list_stored_digests())
            _commit_task(ledger, tracker, setup, entries, used_weights)
        results = outputs.publish_outputs(ledger, setup, entries)
        if labels := dropped_classes.list_pending_drops(self.plan, entries):
            tracker.on_event(
                f"The model keeps {format_list(labels)} until the next task. Append one to the "
                "plan; one with evaluate_only is enough."
            )
        if self.is_deployment:
            tracker.on_step("Sending the final model to the sites")
            _send_model(self.sites, inventory, setup, entries[-1])
            ledger.set_note("delivered", plan_digest)
        return results

    def report_data_change(self, error: SiteDataChangedError) -> None:
        text = (
            f"{error}, as after a withdrawal. Task {self.ledger.count_tasks() + 1} starts again "
            "from a new inventory."
        )
        if text not in self._reported:
            self._reported.add(text)
            changes.record_change(self.ledger, text)
            self.tracker.on_change(text)

    def _fetch_inventory(
        self, schedule: Schedule, entries: Sequence[TaskEntry]
    ) -> tuple[DataInventory, Resolution]:
        self.tracker.begin_run(unresolved_plan := schedule.to_plan(), entries)
        if not entries:
            # Imported late, since a resumed run needs no torch, and while the sites load theirs.
            from wardround_server.workflow.backbones import check_backbone

            if self.plan.backbone:
                check_backbone(self.plan.backbone)
        self.tracker.on_step("Surveying the sites")
        with open_history(self.ledger) as history:
            rolled_back = history.list_manifests() if self.is_deployment else []
        requests = schedule.build_class_requests(entries if self.is_deployment else (), rolled_back)
        inventory = DataInventory.collect(
            unresolved_plan, self.sites, requests, measure_images=not entries
        )
        for site, reply in inventory.replies.items():
            self.tracker.set_device(site, reply.device, reply.gpu_problem)
        resolution = resolve_tasks(schedule, inventory)
        inventory = inventory.with_plan(resolution.plan)
        self.tracker.begin_run(resolution.plan, entries)
        self._report_once([*inventory.collect_warnings(), *resolution.warnings])
        return inventory, resolution

    def _record_setup(
        self,
        inventory: DataInventory,
        resolution: Resolution,
        previous: Setup | None,
        entries: Sequence[TaskEntry],
    ) -> Setup:
        history = dropped_classes.remove_dropped_classes(inventory.plan, entries)
        setup = resolve_setup(
            self.ledger,
            self.sites,
            self.tracker,
            inventory,
            history,
            is_deployment=self.is_deployment,
        )
        postponed = (*(previous.postponed if previous and entries else ()), *resolution.postponed)
        update = {
            "skipped": previous.skipped if previous else (),
            "accepted": previous.accepted if previous else (),
            "postponed": tuple(dict.fromkeys(postponed)),
            "retired_sites": tuple(site for site in inventory.plan.sites if site in self.retired),
        }
        self.ledger.record_setup(setup := setup.model_copy(update=update))
        self.ledger.set_note("delivered", None)
        self._report_once(
            [f"The run leaves out {changes.describe_contribution(item)}." for item in setup.skipped]
        )
        return setup

    def _reopen_unscored_task(self, setup: Setup, entries: list[TaskEntry]) -> bool:
        """With evaluate = "last", a task that has become the last lacks scores and a full head."""
        last = entries[-1]
        is_unscored = not last.scored_sites and last.task.site not in self.retired
        if not is_unscored or not changes.can_repeat_task(self.ledger, setup, last):
            return False
        with open_history(self.ledger) as history:
            history.roll_back(setup, entries, len(entries) - 1)
            history.add_change(f"Task {len(entries)} is now the last, and runs again to be scored.")
        return True

    def _run_task(
        self,
        inventory: DataInventory,
        setup: Setup,
        entries: Sequence[TaskEntry],
        key: TaskKey | None,
    ) -> TaskEntry:
        """`key` is None in a later lap, whose images have already passed their check."""
        task = setup.tasks[len(entries)]
        manifests = tuple(ref.manifest for ref in inventory.get_cohorts([task])[task.site])
        # An acceptance covers the images that the operator decided on, and no others.
        is_accepted = any((item.key, item.manifests) == (key, manifests) for item in setup.accepted)
        history = dropped_classes.remove_dropped_classes(inventory.plan, entries)
        arguments = (self.sites, self.ledger.weights, self.tracker, inventory, setup, history)
        if self.plan.epsilon:
            return PrivateTaskRunner(*arguments).run()
        if self.plan.method == FEDAVG:
            return FedAvgTaskRunner(self.sites, self.ledger, *arguments[2:]).run()
        create_runner = partial(TaskRunner, *arguments, is_deployment=self.is_deployment)
        if key is None:
            return create_runner(accept_contribution=True).run()
        try:
            return create_runner(accept_contribution=is_accepted).run()
        except ContributionRejectedError as error:
            rejection = Rejection(
                key=key,
                task_number=len(entries) + 1,
                classes=TASK_TYPES[self.plan.task_type].list_labels(task.classes),
                manifests=manifests,
                reason=str(error),
            )
            changes.record_change(self.ledger, rejection.reason)
            self.tracker.on_change(rejection.reason)
            self.ledger.set_note("rejection", rejection.model_dump_json())
            raise

    def _report_once(self, texts: Sequence[str]) -> None:
        for text in texts:
            if text not in self._reported:
                self._reported.add(text)
                self.tracker.on_event(text)


def _describe_start(setup: Setup, committed_count: int) -> str:
    settings = setup.settings
    if committed_count:
        return f"Resuming: the ledger holds {committed_count} of {len(setup.tasks)} tasks."
    data = "synthetic phantoms" if setup.synthetic else "images"
    model = f"{settings.backbone} at {settings.image_size} px"
    return f"Starting {settings.method} with {model} on {data}."


def _prepare_sites(
    sites: SiteClient, inventory: DataInventory, setup: Setup, committed_count: int
) -> None:
    settings = setup.settings
    rereads = settings.refresh and (settings.head != "softmax" or inventory.method.needs_means)
    rereads |= settings.method == FEDAVG
    training = inventory.get_training_cohorts(setup.tasks[0 if rereads else committed_count :])
    baseline_sites = get_baseline_cohorts(inventory, setup)
    requests = {
        site: PrepareRequest(
            participants=inventory.identities,
            spec=setup.start.spec,
            training=training.get(site, ()),
            evaluation=cohort,
            epsilon=settings.epsilon,
            baseline_encoder=setup.start if site in baseline_sites else None,
        )
        for site, cohort in inventory.get_cohorts(setup.tasks).items()
    }
    sites.call_all(requests, EmptyReply)


def _commit_task(
    ledger: Ledger,
    tracker: StatusTracker,
    setup: Setup,
    entries: Sequence[TaskEntry],
    used_weights: set[str],
) -> None:
    entry = entries[-1]
    labels = TASK_TYPES[setup.settings.task_type].list_labels(entry.task.classes)
    detail = f"lap {entry.task.lap}" if entry.task.lap > 1 else format_list(labels)
    task = f"Task {entry.number} at {entry.task.site} ({detail})"
    event = f"{task} {describe_decision(entry.gate)}."
    ledger.commit(entry, event)
    ledger.weights.delete_except(used_weights)
    # The last task's outputs are written as the run ends.
    if entry.scored_sites and len(entries) < len(setup.tasks):
        outputs.publish_outputs(ledger, setup, entries)
    tracker.on_task_committed(entry, event)


def _send_model(
    sites: SiteClient, inventory: DataInventory, setup: Setup, entry: TaskEntry
) -> None:
    card, head = outputs.build_model_card(setup, entry), outputs.build_model_head(entry)
    request = SaveModelRequest(
        encoder=entry.encoder, card=card, head=head, reference=entry.reference
    )
    sites.call_all(dict.fromkeys(inventory.replies, request), EmptyReply)
