"""One task: train a student, solve the heads, select a model and score it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from wardround_common.errors import format_list
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.head import Head
from wardround_common.models.weight_store import WeightStore
from wardround_common.protocol.inventory import Cohort
from wardround_common.protocol.messages import TrainReply
from wardround_server.aggregation.aggregator import Aggregator
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.head.builder import HeadBuilder
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.storage.schema import (
    ClassManifest,
    GateDecision,
    Setup,
    TaskEntry,
    ValidationScores,
)
from wardround_server.transport.site_client import SiteClient
from wardround_server.workflow import laps
from wardround_server.workflow.contribution_check import ContributionCheck
from wardround_server.workflow.finding_calibration import validate_findings
from wardround_server.workflow.findings import FindingChecks, score_findings
from wardround_server.workflow.model_selection import select_model
from wardround_server.workflow.scoring import TestCounts, score_model
from wardround_server.workflow.site_reports import has_site_reports, request_site_reports
from wardround_server.workflow.student_training import build_train_request, train_at_site
from wardround_server.workflow.validation import ValidatedModel, validate_candidates


class TaskOutcome(NamedTuple):
    model: ValidatedModel
    decision: GateDecision
    epochs: int = 0
    losses: tuple[dict[str, float], ...] = ()


class TaskRunner:
    """Runs the task that follows `history`. The caller commits the resulting entry.

    `run` raises ContributionRejectedError if the site's data conflicts with the other sites',
    unless `accept_contribution` is set.
    """

    def __init__(
        self,
        sites: SiteClient,
        weights: WeightStore,
        callback: RunCallback,
        inventory: DataInventory,
        setup: Setup,
        history: Sequence[TaskEntry],
        *,
        accept_contribution: bool = False,
        is_deployment: bool = False,
    ) -> None:
        self._accept_contribution, self._is_deployment = accept_contribution, is_deployment
        self._sites, self._weights, self._callback = sites, weights, callback
        self._inventory, self._setup, self._history = inventory, setup, tuple(history)
        self._number = len(history) + 1
        self._tasks = setup.tasks[: self._number]
        self._task = self._tasks[-1]
        self._classes = inventory.plan.list_classes(self._number)
        self._teacher = history[-1].encoder if history else setup.start
        self._is_scored = laps.is_scored(setup.tasks, self._number, inventory.plan.evaluate)
        self._site_cohorts = {
            site: to_manifests(cohort)
            for site, cohort in inventory.get_cohorts(self._tasks).items()
        }
        self._has_findings = setup.settings.task_type == "multi-label"
        self._aggregator = Aggregator(sites, inventory.identities, self._number)
        self._head_builder = HeadBuilder(self._aggregator, inventory, setup.settings, self._history)

    def run(self) -> TaskEntry:
        start_time, site, inventory = time.monotonic(), self._task.site, self._inventory
        cohort = inventory.get_training_cohorts([self._task]).get(site, ())
        check = self._create_contribution_check(cohort)
        if check:
            self._report_step(f"checking the labels at {site}")
            check.check_labels()
        model, decision, epochs, losses = self._update_model(cohort)
        if check and self._should_check_harm(has_student=epochs > 0):
            check.check_harm(model)
        counts, findings = TestCounts.create_empty(len(self._classes)), {}
        if self._is_scored:
            self._report_step("scoring test images")
            if self._has_findings:
                findings = score_findings(self._aggregator, inventory, model, self._history)
            else:
                counts = score_model(self._aggregator, inventory, model, self._history)
        local_baseline = {}
        if self._number == len(self._setup.tasks) and has_site_reports(self._setup.settings):
            self._report_step("comparing with each site's local baseline")
            local_baseline = request_site_reports(
                self._sites, inventory, self._setup, model, counts.test
            )
        self._head_builder.store_statistics(model.encoder)
        reply, validation = inventory.replies[site], None
        if model.score is not None:
            validation = ValidationScores(score=model.score, log_loss=model.log_loss)
        return TaskEntry(
            number=self._number,
            task=self._task,
            cohort=to_manifests(inventory.get_cohorts([self._task])[site]),
            classes=tuple(self._classes),
            version=reply.version,
            code=reply.method.code,
            device=reply.device,
            seconds=time.monotonic() - start_time,
            epochs=epochs,
            losses=losses,
            gate=decision,
            encoder=model.encoder,
            head=model.head,
            shrinkage=model.shrinkage,
            temperature=model.temperature,
            knowledge=model.class_means,
            reference=model.reference,
            membership_auc=model.membership_auc,
            site_cohorts=self._site_cohorts,
            sites_without_patient_ids=tuple(
                name for name in self._site_cohorts if not inventory.replies[name].has_patient_ids
            ),
            local_baseline=local_baseline,
            validation=validation,
            thresholds=model.thresholds,
            findings=findings,
            **vars(counts),
        )

    def _update_model(self, cohort: Cohort) -> TaskOutcome:
        if reason := self._find_reason_not_to_train(cohort):
            model = self._build_teacher_model(cohort)
            decision = GateDecision(kept="teacher", reason=reason, teacher_score=model.score)
            return TaskOutcome(model, decision)
        self._report_step(f"training at {self._task.site}")
        request = build_train_request(self._inventory, self._setup, self._history, cohort)
        trained = train_at_site(self._sites, self._weights, self._task.site, request)
        epochs = trained.epochs or request.epochs
        return TaskOutcome(*self._select_model(trained), epochs, trained.losses)

    def _create_contribution_check(
        self, cohort: Cohort
    ) -> ContributionCheck | FindingChecks | None:
        if self._accept_contribution or not (self._history and cohort):
            return None
        if self._has_findings:
            return FindingChecks(self._sites, self._inventory, self._history)
        return ContributionCheck(self._sites, self._inventory, self._history, self._task, cohort)

    def _should_check_harm(self, *, has_student: bool) -> bool:
        settings = self._setup.settings
        if has_student and not settings.gate:
            # Without refresh, or with softmax, it forgets earlier sites whatever the new data is.
            return settings.refresh and settings.head != "softmax" and self._is_head_used
        return has_student or self._is_head_used

    @property
    def _is_head_used(self) -> bool:
        """Whether the model is scored or delivered. Otherwise an approximate head is enough.

        In a deployment, any head may be the last that has the exact means of a site that retires.
        """
        if self._is_scored or self._is_deployment:
            return True
        return not self._inventory.get_training_cohorts(self._setup.tasks[self._number :])

    def _find_reason_not_to_train(self, cohort: Cohort) -> str | None:
        settings = self._setup.settings
        if not self._inventory.method.trains:
            return f"{settings.method} trains no student"
        if not cohort:
            return "the site only evaluates"
        if len(self._classes) == 1:
            return "one class gives a student nothing to learn"
        if settings.gate and (names := self._inventory.list_unvalidated_classes(self._tasks)):
            return f"with no validation images of {format_list(names)}, the gate could not see harm"
        if settings.head != "softmax" and (carried := self._head_builder.carried):
            names = [self._classes[index] for index in carried.indices]
            return f"no site supplies {format_list(names)}, so a new encoder would have no head"
        return None

    def _build_teacher_model(self, cohort: Cohort) -> ValidatedModel:
        if self._history and not cohort:
            return ValidatedModel.from_entry(self._history[-1])
        return self._find_reusable_teacher() or self._build_models([self._teacher])[0]

    def _find_reusable_teacher(self) -> ValidatedModel | None:
        """In a later lap the committed head is current, so the sites release nothing for it."""
        if self._task.lap == 1:
            return None
        previous = self._history[-1]
        if not previous.validation or previous.site_cohorts != self._site_cohorts:
            return None
        return replace(ValidatedModel.from_entry(previous), **dict(previous.validation))

    def _select_model(self, trained: TrainReply) -> tuple[ValidatedModel, GateDecision]:
        encoder = EncoderRef(spec=self._teacher.spec, weights=trained.weights)
        if not self._setup.settings.gate:
            (student,) = self._build_models([encoder], trained.classifier)
            reason = "the gate is off"
            return student, GateDecision(kept="student", reason=reason, student_score=student.score)
        if teacher := self._find_reusable_teacher():
            (student,) = self._build_models([encoder], is_gated=True)
        else:
            student, teacher = self._build_models([encoder, self._teacher], is_gated=True)
        decision = select_model(student, teacher)
        return student if decision.kept == "student" else teacher, decision

    def _build_models(
        self, encoders: list[EncoderRef], classifier: Head | None = None, *, is_gated: bool = False
    ) -> list[ValidatedModel]:
        self._report_step("solving the head")
        inventory, builder = self._inventory, self._head_builder
        is_used = self._is_head_used or is_gated
        candidates = builder.build_candidates(encoders, classifier, is_used=is_used)
        self._report_step("validating")
        cohorts = inventory.get_validation_cohorts(self._tasks) if is_used else {}
        if self._has_findings:
            return validate_findings(self._aggregator, inventory, candidates, cohorts, builder)
        return validate_candidates(self._aggregator, inventory, candidates, cohorts, builder.scopes)

    def _report_step(self, text: str) -> None:
        lap = f", lap {self._task.lap}" if self._task.lap > 1 else ""
        self._callback.on_step(f"Task {self._number}/{len(self._setup.tasks)}{lap}: {text}")


def to_manifests(cohort: Cohort) -> tuple[ClassManifest, ...]:
    return tuple(ClassManifest(name=r.name, index=r.index, manifest=r.manifest) for r in cohort)
