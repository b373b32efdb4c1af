"""Handlers for the three rounds that solve a head."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from cryptography.exceptions import InvalidTag

from wardround_client.errors import SiteError
from wardround_client.privacy.release_filter import Result
from wardround_client.statistics.class_statistics import ClassStatistics, FeatureStatistics
from wardround_client.statistics.quantization import quantize_moments
from wardround_client.worker.handlers.context import JobContext
from wardround_common.arrays import Floats
from wardround_common.io.hashing import hash_bytes
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.protocol.base import EmptyReply
from wardround_common.protocol.statistics import (
    MAX_ENCODERS,
    CoarseMomentsReply,
    CoarseMomentsRequest,
    HeadReply,
    HeadRequest,
    RotatedMomentsReply,
    RotatedMomentsRequest,
    RotatedRequest,
    StatisticsRequest,
    StoreStatisticsRequest,
)
from wardround_common.secure_aggregation import derive_key, generate_rotation

# Rounding removes the floating-point error of the rotation, so that the head does not depend on it.
_WEIGHT_STEP = 2**-8

# Rounds 2 and 3 use the same rotations.
_get_cached_rotation = lru_cache(maxsize=MAX_ENCODERS)(generate_rotation)


def handle_coarse_moments(request: CoarseMomentsRequest, context: JobContext) -> Result:
    summands = {name: np.zeros(spec.shape) for name, spec in request.get_layout().items()}
    cohort = (*request.scope.training, *(key.class_ref for key in request.scope.stored))
    patients = {
        class_ref.index: [case.unit for case in split.cases]
        for class_ref, split in zip(
            cohort, context.data.catalog.get_splits(cohort, "train"), strict=True
        )
    }
    for position, encoder in enumerate(request.encoders):
        classes = load_class_statistics(request, encoder, context)
        indices, counts = list(classes), np.array([item.count for item in classes.values()])
        coarse = quantize_moments(list(classes.values()), [patients[index] for index in indices])
        shares = counts / request.counts[indices]
        summands["variances"][position] = coarse.scale**2 * counts.sum() / request.counts.sum()
        summands["means"][position, indices] = shares[:, None] * coarse.means
        summands["mean_errors"][position, indices] = shares * coarse.mean_errors
    recipients = request.round.participants.values() if _is_leader(request, context) else ()
    sealed_secrets = context.keyring.encrypt_group_secret(recipients, request.hash_solve())
    return Result(CoarseMomentsReply(sealed_secrets=tuple(sealed_secrets)), summands)


def handle_rotated_moments(request: RotatedMomentsRequest, context: JobContext) -> Result:
    summands = {name: np.zeros(spec.shape) for name, spec in request.get_layout().items()}
    for position, encoder in enumerate(request.encoders):
        origin, scale = request.origins[position], request.scales[position]
        classes = load_class_statistics(request, encoder, context)
        means = np.zeros((request.class_count, request.width))
        for index, statistics in classes.items():
            means[index] = (statistics.mean - origin) * statistics.count / request.counts[index]
        transform = _get_rotation(request, position, context) / scale[:, None]
        summands["means"][position] = means @ transform
        if request.coarse_means is not None:
            if _is_leader(request, context):
                offsets = request.coarse_means[position] - origin
                summands["coarse_means"][position] = offsets @ transform
            moment = _rotate_second_moment(classes, origin, transform) / request.counts.sum()
            summands["second_moments"][position] = moment[np.triu_indices(request.width)]
        context.reporter.advance(0)
    return Result(RotatedMomentsReply(), summands)


def handle_head(request: HeadRequest, context: JobContext) -> Result:
    summands = {name: np.zeros(spec.shape) for name, spec in request.get_layout().items()}
    weights = np.zeros(request.rotated_weights.shape)
    for position, encoder in enumerate(request.encoders):
        unrotated = request.rotated_weights[position] @ _get_rotation(request, position, context).T
        # Adding zero turns -0.0, whose sign is rounding error, into 0.0.
        weights[position] = np.round(unrotated / _WEIGHT_STEP) * _WEIGHT_STEP + 0.0
        raw_weights = weights[position] / (request.scales[position] * request.width)
        for index, statistics in load_class_statistics(request, encoder, context).items():
            directions = raw_weights[index] - raw_weights
            margins = directions @ (statistics.mean - request.origins[position])
            squares = statistics.project_scatter(directions) + statistics.count * margins**2
            pooled_count = request.counts[index]
            summands["margin_means"][position, index] = margins * statistics.count / pooled_count
            summands["margin_squares"][position, index] = squares / pooled_count
    return Result(HeadReply(weights=weights if _is_leader(request, context) else None), summands)


def handle_store_statistics(request: StoreStatisticsRequest, context: JobContext) -> Result:
    for key in request.classes:
        context.data.load_stored_statistics(key, request.encoder, request.width, context.reporter)
    context.data.statistics_store.delete_except(request.classes, request.width)
    return Result(EmptyReply())


def load_class_statistics(
    request: StatisticsRequest, encoder: EncoderRef, context: JobContext
) -> dict[int, ClassStatistics]:
    """Return the statistics of the classes in the request's scope, by class index."""
    data, scope, width = context.data, request.scope, request.width
    groups = data.embed_rows(encoder, scope.training, "train", context.reporter)
    classes: dict[int, ClassStatistics] = {
        class_ref.index: FeatureStatistics(features[:, -width:], rows)
        for class_ref, (features, rows) in zip(scope.training, groups, strict=True)
    }
    for key in scope.stored:
        statistics = data.load_stored_statistics(key, encoder, width, context.reporter)
        classes[key.class_ref.index] = statistics
    if not classes or any(request.counts[i] < item.count for i, item in classes.items()):
        raise SiteError("request", "The pooled counts must include each of its own classes.")
    return classes


def _is_leader(request: StatisticsRequest, context: JobContext) -> bool:
    return request.round.leader == context.data.config.name


def _get_rotation(request: RotatedRequest, position: int, context: JobContext) -> Floats:
    participants = request.round.participants
    sealed = request.sealed_secrets[list(participants).index(context.data.config.name)]
    try:
        leader = participants[request.round.leader]
        secret = context.keyring.decrypt_group_secret(sealed, leader, request.hash_solve())
    except InvalidTag as error:
        message = f"The group secret was not sealed by {request.round.leader} for this solve."
        raise SiteError("policy", message) from error
    # One rotation under two scales would reveal the coordinate axes.
    basis = request.origins[position].tobytes() + request.scales[position].tobytes()
    key = derive_key(secret, f"rotation {position} {hash_bytes(basis)}".encode())
    return _get_cached_rotation(key, request.width)


def _rotate_second_moment(
    classes: Mapping[int, ClassStatistics], origin: Floats, transform: Floats
) -> Floats:
    """Return the sum over images of y yᵀ, where y = (features - origin) @ transform."""
    moment = np.zeros(transform.shape)
    for statistics in classes.values():
        moment += statistics.compute_scatter()
    offsets = np.stack([(item.mean - origin) * item.count**0.5 for item in classes.values()])
    moment += offsets.T @ offsets
    # torch uses every core, where NumPy is limited to one.
    matrix = torch.from_numpy(transform)
    return (matrix.T @ torch.from_numpy(moment) @ matrix).numpy()
