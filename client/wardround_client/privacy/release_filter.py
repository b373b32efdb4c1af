"""The filter that every job passes: its request on the way in, and its reply on the way out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from numpy.typing import ArrayLike

from wardround_client.data.site_data import SiteData
from wardround_client.errors import SiteError
from wardround_client.privacy import policy
from wardround_client.privacy.peers import PeerStore
from wardround_client.privacy.request_quota import RequestQuota
from wardround_common.io.hashing import hash_bytes
from wardround_common.names import normalize_name
from wardround_common.plan_options import FEDAVG
from wardround_common.protocol.aggregation import (
    AggregationRequest,
    MaskedReply,
    Participants,
    encode_fixed_point,
)
from wardround_common.protocol.base import Reply
from wardround_common.protocol.commands import compute_job_id
from wardround_common.protocol.messages import (
    InventoryRequest,
    PrepareRequest,
    Request,
    SaveModelRequest,
    TrainRequest,
)
from wardround_common.protocol.quality_control import QualityControlRequest
from wardround_common.protocol.training import UpdateRequest
from wardround_common.secure_aggregation import Keyring
from wardround_common.task_types import MULTI_LABEL


@dataclass(frozen=True)
class Result:
    """What a handler computed, before the filter."""

    reply: Reply
    summands: Mapping[str, ArrayLike] = field(default_factory=dict)
    """The unmasked arrays of an aggregation request's layout."""


class ReleaseFilter:
    def __init__(self, data: SiteData, keyring: Keyring) -> None:
        self._data, self._keyring = data, keyring
        self._peers = PeerStore(data.directory)
        self._quota = RequestQuota(data.directory)

    def authorize_request(self, request: Request) -> None:
        """Raise SiteError unless the site's policy allows `request`."""
        config = self._data.config
        if not isinstance(request, SaveModelRequest):  # Its reply depends on no data.
            policy.check_epsilon(config, request.get_epsilon())
        if isinstance(request, InventoryRequest | TrainRequest):
            policy.check_method(config, request.method)
            policy.check_task_type(config, request.task_type)
        if isinstance(request, UpdateRequest):
            policy.check_method(config, request.training.method)
            policy.check_task_type(config, request.training.task_type)
        if isinstance(request, TrainRequest) and request.method == FEDAVG:
            raise SiteError("policy", f"It releases the weights of {FEDAVG} only masked.")
        for encoder in request.list_encoders():
            policy.check_encoder(config, encoder.spec)
        if isinstance(request, PrepareRequest):
            policy.check_encoder(config, request.spec)
            self._check_participants(request.participants)
        elif isinstance(request, TrainRequest | QualityControlRequest):
            self._count_request(request, request.task, request.class_count)
        elif isinstance(request, AggregationRequest):
            self._check_participants(request.round.participants)
            self._check_scope(request)
            self._count_request(request, request.round.task, request.class_count)

    def release_result(self, request: Request, result: Result) -> Reply:
        """Record which images the reply reveals something about, and mask its summands."""
        for cohort, split in request.list_inputs():
            self._data.record_release(cohort, split, request.list_encoders()[0].spec)
        if not (isinstance(request, AggregationRequest) and isinstance(result.reply, MaskedReply)):
            return result.reply
        try:
            words = encode_fixed_point(result.summands, request.get_layout())
        except OverflowError as error:
            message = f"Its statistics overflow: {error}. Lower learning_rate, or change backbone."
            raise SiteError("diverged", message) from error
        participants = list(request.round.participants.values())
        masked = self._keyring.mask_values(words, participants, request.hash_shared_fields())
        return result.reply.model_copy(update={"masked": masked})

    def _check_participants(self, participants: Participants) -> None:
        own_name = self._data.config.name
        if participants.get(own_name) != self._keyring.identity:
            raise SiteError("policy", f"The participants lack its own key, as site {own_name}.")
        self._peers.check_participants(participants, own_name)

    def _check_scope(self, request: AggregationRequest) -> None:
        scope, expected = request.scope, request.round.scope_digests.get(self._data.config.name)
        if hash_bytes(scope.encode()) != expected:
            raise SiteError("policy", "The request's scope differs from the one in its round.")
        for cohort, _ in request.list_inputs():
            indices = [class_ref.index for class_ref in cohort]
            if len(set(indices)) < len(indices) or max(indices, default=0) >= request.class_count:
                message = f"Class indices must be distinct and below {request.class_count}."
                raise SiteError("request", message)

    def _count_request(self, request: Request, task: int, class_count: int) -> None:
        if isinstance(request, UpdateRequest):
            self._quota.count_update(self._data.config, request)
            return
        kind: str = request.kind
        if self._data.config.task_type == "multi-label" and class_count == 2:
            # Each finding is checked and scored by a request of its own.
            names = (ref.name for cohort, _ in request.list_inputs() for ref in cohort)
            findings = MULTI_LABEL.list_labels(map(normalize_name, names))
            kind += f" {min(findings, default='')}"
        self._quota.count_request(
            self._data.config,
            job_id=compute_job_id(request),
            kind=kind,
            task=task,
            class_count=class_count,
        )
