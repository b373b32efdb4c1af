"""One task under differential privacy: add its noisy moments, solve the head and score it."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from wardround_common.models.head import Head
from wardround_common.models.weight_store import WeightStore
from wardround_common.protocol.differential_privacy import (
    MARGIN_BINS,
    FeatureScaler,
    NoisyCounts,
    NoisyEvaluationReply,
    NoisyEvaluationRequest,
    NoisyMoments,
    NoisyMomentsReply,
    NoisyMomentsRequest,
)
from wardround_common.protocol.inventory import Cohort
from wardround_common.protocol.statistics import check_shape
from wardround_common.records import Array
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.differential_privacy import noisy_lda
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.storage.schema import (
    ClassMeans,
    GateDecision,
    PrivacyState,
    Setup,
    SiteCounts,
    TaskEntry,
)
from wardround_server.transport.site_client import InvalidReplyError, SiteClient
from wardround_server.workflow.scoring import TestCounts, list_external_sites
from wardround_server.workflow.task_runner import to_manifests

# A temperature is fitted only if the validation patients outnumber the noise by this factor.
_MIN_SIGNAL_TO_NOISE = 3


class PrivateTaskRunner:
    """As TaskRunner. Only the task's site reads training images, so earlier ones spend nothing."""

    def __init__(
        self,
        sites: SiteClient,
        weights: WeightStore,
        callback: RunCallback,
        inventory: DataInventory,
        setup: Setup,
        history: Sequence[TaskEntry],
    ) -> None:
        self._sites, self._weights, self._callback = sites, weights, callback
        self._inventory, self._setup = inventory, setup
        assert setup.settings.epsilon
        self._epsilon = setup.settings.epsilon
        self._previous = history[-1] if history else None
        self._state = self._previous.privacy if self._previous else None
        self._number = len(history) + 1
        self._tasks = setup.tasks[: self._number]
        self._classes = inventory.plan.list_classes(self._number)
        self._external_sites = list_external_sites(inventory, self._number, history)
        self._spent = dict(self._state.spent_epsilon) if self._state else {}
        for site, reply in inventory.replies.items():
            self._record_spending(site, reply.spent_epsilon)

    def run(self) -> TaskEntry:
        start_time, task, inventory = time.monotonic(), self._tasks[-1], self._inventory
        scaler = self._load_scaler()
        total = (
            NoisyMoments.decode(self._weights.read(self._state.moments)) if self._state else None
        )
        temperature = self._previous.temperature if self._previous else 1
        if cohort := inventory.get_training_cohorts([task]).get(task.site):
            self._report_step(f"computing noisy statistics at {task.site}")
            moments, indices = self._fetch_moments(cohort, scaler), [ref.index for ref in cohort]
            total = noisy_lda.add_moments(total, moments, indices, len(self._classes))
            head = scaler.fold_into(noisy_lda.solve_head(total))
            temperature = self._fit_temperature(head) or temperature
            head = head.apply_temperature(temperature)
        else:
            assert self._previous  # The first task has training images for each of its classes.
            assert total
            head = self._previous.head
        test_counts = vars(TestCounts.create_empty(len(self._classes)))
        test_counts |= {"test": self._score_head(head), "confusion": None}
        test_counts["external_sites"] = self._external_sites
        reply, site_cohorts = inventory.replies[task.site], inventory.get_cohorts(self._tasks)
        return TaskEntry(
            number=self._number,
            task=task,
            cohort=to_manifests(inventory.get_cohorts([task])[task.site]),
            classes=tuple(self._classes),
            version=reply.version,
            code=reply.method.code,
            device=reply.device,
            seconds=time.monotonic() - start_time,
            epochs=0,
            losses=(),
            gate=GateDecision(kept="teacher", reason="differential privacy freezes the encoder"),
            encoder=self._setup.start,
            head=head,
            shrinkage=None,
            temperature=temperature,
            knowledge=ClassMeans(counts=total.counts.round().astype(np.int64), means=None),
            reference=None,
            sites_without_patient_ids=tuple(
                site for site in site_cohorts if not inventory.replies[site].has_patient_ids
            ),
            privacy=PrivacyState(
                spent_epsilon=self._spent,
                scaler=self._weights.add(scaler.encode()),
                moments=self._weights.add(total.encode()),
            ),
            **test_counts,
        )

    def _load_scaler(self) -> FeatureScaler:
        if self._state:
            return FeatureScaler.decode(self._weights.read(self._state.scaler))
        # Imported late, since a resumed run needs no torch.
        from wardround_server.differential_privacy.reference_images import fit_scaler

        self._report_step("embedding reference images")
        return fit_scaler(self._setup.start.spec, self._weights.read(self._setup.start.weights))

    def _fetch_moments(self, cohort: Cohort, scaler: FeatureScaler) -> NoisyMoments:
        site = self._tasks[-1].site
        remaining_count = sum(
            site in self._inventory.get_training_cohorts([task])
            for task in self._setup.tasks[self._number - 1 :]
        )
        request = NoisyMomentsRequest(
            epsilon=self._epsilon,
            share=1 / remaining_count,
            encoder=self._setup.start,
            cohort=cohort,
            task=self._number,
            scaler=scaler,
        )
        reply = self._sites.call(site, request, NoisyMomentsReply)
        self._record_spending(site, reply.spent_epsilon)
        moments, width = reply.moments, len(scaler.centre)
        _check_array(site, moments.counts, len(cohort), minimum=1)
        _check_array(site, moments.sums, len(cohort), width)
        _check_array(site, moments.sum_variances, len(cohort), minimum=0)
        if moments.scatter is not None:
            _check_array(site, moments.scatter, width, width)
        return moments

    def _fit_temperature(self, head: Head) -> float | None:
        inventory = self._inventory
        last_number = max(
            number
            for number, task in enumerate(self._setup.tasks, 1)
            if inventory.get_training_cohorts([task])
        )
        if len(self._classes) == 1 or not (share := self._select_share(last_number)):
            return None
        self._report_step("validating")
        results = self._evaluate("val", inventory.get_validation_cohorts(self._tasks), head, share)
        margins = np.zeros((2, MARGIN_BINS))
        for site, result in results.items():
            margins += _check_array(site, result.counts, *margins.shape)
        variance = margins.size * sum(result.noise_variance for result in results.values())
        if margins.sum() > _MIN_SIGNAL_TO_NOISE * math.sqrt(variance):
            return noisy_lda.select_temperature(margins)
        self._callback.on_event(
            f"Task {self._number} has too few validation patients, or too little of their privacy "
            "budget, to calibrate the probabilities. They may be overconfident."
        )
        return None

    def _score_head(self, head: Head) -> dict[str, SiteCounts]:
        if not (share := self._select_share(len(self._setup.tasks))):
            return {}
        self._report_step("scoring test images")
        cohorts, counts = self._inventory.get_cohorts(self._tasks), {}
        for site, result in self._evaluate("test", cohorts, head, share).items():
            indices = tuple(ref.index for ref in cohorts[site])
            rows = _check_array(site, result.counts, len(indices), len(self._classes), minimum=0)
            counts[site] = SiteCounts(classes=indices, confusion=rows.astype(np.int64))
        return counts

    def _select_share(self, last_number: int) -> float:
        """Give task `last_number` at least half of the budget, and the others equal shares."""
        if self._number == last_number:
            return 1
        if self._inventory.plan.evaluate == "last":
            return 0
        return 1 / (last_number - self._number + last_number - 1)

    def _evaluate(
        self, split: Literal["val", "test"], cohorts: Mapping[str, Cohort], head: Head, share: float
    ) -> dict[str, NoisyCounts]:
        """Return the counts of the sites that have budget left."""
        requests = {
            site: NoisyEvaluationRequest(
                epsilon=self._epsilon,
                share=share,
                encoder=self._setup.start,
                cohort=cohort,
                split=split,
                head=head,
            )
            for site, cohort in cohorts.items()
        }
        results = {}
        for site, reply in self._sites.call_all(requests, NoisyEvaluationReply).items():
            self._record_spending(site, reply.spent_epsilon)
            if reply.result:
                results[site] = reply.result
            elif split == "test":
                self._callback.on_event(
                    f"Site {site} has spent its test patients' privacy budget, so the model of "
                    f"task {self._number} is not measured there. Raise epsilon for later tasks."
                )
        return results

    def _record_spending(self, site: str, spent_epsilon: float) -> None:
        # A stored reply or the inventory may predate a later release.
        self._spent[site] = max(spent_epsilon, self._spent.get(site, 0))

    def _report_step(self, text: str) -> None:
        self._callback.on_step(f"Task {self._number}/{len(self._setup.tasks)}: {text}")


def _check_array(site: str, array: Array, *shape: int, minimum: float = -math.inf) -> Array:
    try:
        check_shape("each statistic", array, *shape)
    except ValueError as error:
        raise InvalidReplyError(site, f"an invalid array ({error})") from error
    if (array < minimum).any():
        raise InvalidReplyError(site, f"the value {array.min():g} where {minimum:g} is the minimum")
    return array
