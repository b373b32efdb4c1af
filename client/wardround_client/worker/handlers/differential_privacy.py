"""Handlers for a plan with `epsilon`. No reply depends on the data except through the budget.

They bypass snapshots, whose manifests and refusals are exact functions of the data.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from wardround_client.data.class_split import ClassSplit
from wardround_client.differential_privacy import evaluation, gaussian, moments
from wardround_client.differential_privacy.budget import PrivacyBudget
from wardround_client.errors import SiteError
from wardround_client.privacy.release_filter import Result
from wardround_client.progress import ProgressReporter
from wardround_client.worker.handlers import lifecycle
from wardround_client.worker.handlers.context import JobContext
from wardround_common.arrays import Floats
from wardround_common.io.hashing import hash_bytes
from wardround_common.names import normalize_name
from wardround_common.protocol.base import BaseRequest, EmptyReply, Split
from wardround_common.protocol.differential_privacy import (
    AccountedRequest,
    NoisyCounts,
    NoisyEvaluationReply,
    NoisyEvaluationRequest,
    NoisyMoments,
    NoisyMomentsReply,
    NoisyMomentsRequest,
)
from wardround_common.protocol.inventory import ClassInventory, WithholdingReason
from wardround_common.protocol.messages import InventoryReply, InventoryRequest, PrepareRequest
from wardround_common.records import Record

# At epsilon 8, this gives patient counts a noise standard deviation of 5.
_INVENTORY_SHARE = 0.015

RecordT = TypeVar("RecordT", bound=Record)


def handle_private_request(request: BaseRequest, context: JobContext) -> Result:
    """Run a handler without the progress counts and data errors that would reveal exact counts."""
    # With no snapshot, a new listing is what excludes deleted files and withdrawn patients.
    context.data.invalidate_catalog()
    hidden_reporter = ProgressReporter(guard=lambda: context.reporter.advance(0))
    try:
        return _HANDLERS[type(request)](request, replace(context, reporter=hidden_reporter))
    except SiteError as error:
        if error.failure.code not in ("data", "absent"):
            raise
        message = "Its data cannot be read. Run there: wardround site check DIR"
        raise SiteError(error.failure.code, message, str(error)) from error


def _handle_inventory(request: InventoryRequest, context: JobContext) -> Result:
    data, names = context.data, [normalize_name(item.name) for item in request.classes]
    site_fields = lifecycle.describe_site(request, context)

    def release(cost: float) -> NoisyCounts:
        weights = _compute_weights(_select_splits(names, "train", context))
        return NoisyCounts(counts=moments.release_counts(weights, cost), noise_variance=1 / cost)

    counts = [0] * len(names)
    if not data.config.evaluate_only:
        key = ("inventory", names)
        released = _release_once(request, context, key, "train", _INVENTORY_SHARE, release)
        counts = [round(count) for count in _decode_training(NoisyCounts, released).counts]
    labels = data.catalog.list_labels()
    reply = InventoryReply(
        **site_fields,
        classes=tuple(_build_inventory(*item, context) for item in zip(names, counts, strict=True)),
        has_patient_ids=any(c.patient for label in labels for c in data.catalog.get_cases(label)),
        geometry=None,
        overlaps={},
        spent_epsilon=_open_budget(context).get_spent_epsilon(),
    )
    return Result(reply)


def _handle_prepare(request: PrepareRequest, context: JobContext) -> Result:
    # A patient with images in several splits is pinned to the first of them here.
    splits = [
        *_select_splits((ref.name for ref in request.training), "train", context),
        *_select_splits((ref.name for ref in request.evaluation), "val", context),
        *_select_splits((ref.name for ref in request.evaluation), "test", context),
    ]
    context.data.prepare_caches(splits, request.spec, context.reporter)
    return Result(EmptyReply())


def _handle_moments(request: NoisyMomentsRequest, context: JobContext) -> Result:
    def release(cost: float) -> NoisyMoments:
        groups, weights = _embed_cohort(request, "train", context)
        features = moments.WeightedFeatures(groups, weights, request.scaler)
        return moments.release_moments(features, cost)

    # The scaler follows from the encoder. Its last bits may differ in a retry, which must be free.
    names = [normalize_name(ref.name) for ref in request.cohort]
    key = ("moments", request.task, names, request.encoder.encode())
    released = _release_once(request, context, key, "train", request.share, release)
    reply = NoisyMomentsReply(
        moments=_decode_training(NoisyMoments, released),
        spent_epsilon=_open_budget(context).get_spent_epsilon(),
    )
    return Result(reply)


def _handle_evaluation(request: NoisyEvaluationRequest, context: JobContext) -> Result:
    is_test = request.split == "test"
    mechanism = evaluation.release_confusion if is_test else evaluation.release_margins

    def release(cost: float) -> NoisyCounts:
        groups, weights = _embed_cohort(request, request.split, context)
        logits = list(map(request.head.compute_logits, groups))
        counts = mechanism(logits, weights, [ref.index for ref in request.cohort], cost)
        return NoisyCounts(counts=counts, noise_variance=1 / cost)

    classes = [(normalize_name(ref.name), ref.index) for ref in request.cohort]
    key = (request.split, classes, request.encoder.encode(), hash_bytes(request.head.encode()))
    released = _release_once(request, context, key, request.split, request.share, release)
    reply = NoisyEvaluationReply(
        result=NoisyCounts.decode(released) if released else None,
        spent_epsilon=_open_budget(context).get_spent_epsilon(),
    )
    return Result(reply)


def _open_budget(context: JobContext) -> PrivacyBudget:
    return PrivacyBudget(context.data.directory.privacy_budget)


def _release_once(
    request: InventoryRequest | AccountedRequest,
    context: JobContext,
    key: tuple[object, ...],
    split: Split,
    share: float,
    release: Callable[[float], Record],
) -> bytes | None:
    if context.data.config.evaluate_only and split != "test":
        raise SiteError("policy", f"It sets evaluate_only, so it releases nothing of {split!r}.")
    assert request.epsilon  # The dispatcher selects these handlers by it.
    digest = hash_bytes(ascii(key).encode())
    return _open_budget(context).get_or_release(
        digest, split, request.epsilon, share, lambda cost: release(cost).encode()
    )


def _decode_training(record_type: type[RecordT], released: bytes | None) -> RecordT:
    if released is None:
        raise SiteError(
            "policy",
            "It has spent the privacy budget of its training patients. Raise epsilon in the plan, "
            "up to the site's max_epsilon, or remove its new tasks.",
        )
    return record_type.decode(released)


def _select_splits(names: Iterable[str], split: Split, context: JobContext) -> list[ClassSplit]:
    """Return each class's images in `split`, without patients who are pinned to another split."""
    catalog = context.data.catalog
    classes = [[case for case in catalog.get_cases(name) if case.split == split] for name in names]
    patients = _open_budget(context).claim_patients(
        (case.unit for cases in classes for case in cases), split
    )
    return [
        ClassSplit(tuple(sorted((c for c in cases if c.unit in patients), key=lambda c: c.digest)))
        for cases in classes
    ]


def _compute_weights(splits: Sequence[ClassSplit]) -> list[Floats]:
    return gaussian.compute_patient_weights([[case.unit for case in s.cases] for s in splits])


def _embed_cohort(
    request: AccountedRequest, split: Split, context: JobContext
) -> tuple[list[Floats], list[Floats]]:
    """Return each class's features, and its images' weights."""
    splits = _select_splits((ref.name for ref in request.cohort), split, context)
    # An error on NaN would let a crafted encoder test for one image at no cost.
    groups = context.data.features.get(
        request.encoder, splits, context.reporter, exact=split == "test", allow_non_finite=True
    )
    return groups, _compute_weights(splits)


def _build_inventory(name: str, noisy_count: int, context: JobContext) -> ClassInventory:
    config = context.data.config
    withheld: WithholdingReason | None = None
    if noisy_count < config.floor:
        withheld, noisy_count = "evaluate-only" if config.evaluate_only else "below-floor", 0
    return ClassInventory(
        train=noisy_count,
        train_patients=noisy_count,
        val=0,
        val_patients=0,
        test=0,
        test_patients=0,
        manifest=hash_bytes(name.encode()),
        withheld=withheld,
        held_back=False,
    )


_HANDLERS: dict[type[BaseRequest], Callable[[Any, JobContext], Result]] = {
    InventoryRequest: _handle_inventory,
    PrepareRequest: _handle_prepare,
    NoisyMomentsRequest: _handle_moments,
    NoisyEvaluationRequest: _handle_evaluation,
}
