"""The requests that are not aggregation rounds, their replies, and the union of all requests."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveInt

from wardround_common.io.hashing import Digest
from wardround_common.models.encoder_spec import EncoderRef, EncoderSpec
from wardround_common.models.head import Head
from wardround_common.models.model_file import ModelCard
from wardround_common.models.out_of_distribution import Reference
from wardround_common.names import Name
from wardround_common.plan_options import Epsilon, HeadKind
from wardround_common.preprocessing import Preprocessing
from wardround_common.protocol.aggregation import Participants, SiteIdentity
from wardround_common.protocol.base import BaseRequest, Reply, Split
from wardround_common.protocol.class_counts import CountRequest
from wardround_common.protocol.differential_privacy import (
    NoisyEvaluationRequest,
    NoisyMomentsRequest,
)
from wardround_common.protocol.evaluation import ScoreRequest, ValidationRequest
from wardround_common.protocol.evidence import (
    BreakdownRequest,
    RescoreRequest,
    ThresholdRequest,
    VarianceRequest,
)
from wardround_common.protocol.findings import FindingValidationRequest
from wardround_common.protocol.geometry import ImageGeometry
from wardround_common.protocol.inventory import ClassInventory, ClassRequest, Cohort
from wardround_common.protocol.quality_control import (
    HarmCheckRequest,
    LabelCheckRequest,
    SiteReportRequest,
)
from wardround_common.protocol.statistics import (
    CoarseMomentsRequest,
    HeadRequest,
    RotatedMomentsRequest,
    StoreStatisticsRequest,
)
from wardround_common.protocol.training import ThroughputRequest, TrainingParameters, UpdateRequest
from wardround_common.records import Record
from wardround_common.runtime.gpu_problems import GpuProblem
from wardround_common.task_types import OptionalTaskType

LossTerms = Annotated[dict[Name, float], Field(max_length=32)]
Overlap = Literal["patients", "identical images"]


class InventoryRequest(BaseRequest):
    """Ask how many images a site has of `classes`, and whether it can run `method`."""

    kind: Literal["survey"] = "survey"
    nonce: str
    """Makes each inventory a new job."""
    classes: tuple[ClassRequest, ...]
    method: str
    settings: dict[str, JsonValue]
    measure_images: bool
    task_type: OptionalTaskType = "single-label"
    preprocessing: Preprocessing = Preprocessing()
    """The plan's, with its sequences and `group_by`."""
    epsilon: Epsilon | None = None

    def get_epsilon(self) -> float | None:
        return self.epsilon


class MethodMetadata(Record):
    settings: dict[str, JsonValue]
    """With defaults filled in."""
    code: Digest
    trains: bool
    has_classifier: bool
    needs_means: bool
    head: HeadKind
    refresh: bool
    gate: bool
    is_multi_label: bool = False


class InventoryReply(Reply):
    disclosure = (
        "Version, device type, why a GPU is unusable, public keys and floors. For each class that "
        "the plan names: image and patient counts per split, and one hash of them all. The "
        "typical image size, modality and number of views, whether most cases are cine loops, "
        "and how many patients or images are in two splits"
    )

    version: str = Field(max_length=40)
    device: str = Field(max_length=100)
    gpu_problem: GpuProblem | None = None
    """Why the site uses its CPU although it has a GPU."""
    has_fast_16_bit: bool
    """Whether the device multiplies 16-bit numbers faster than float32, as any GPU does."""
    identity: SiteIdentity
    floor: PositiveInt
    evaluation_floor: PositiveInt
    method: MethodMetadata
    classes: tuple[ClassInventory | None, ...]
    """In the request's order. None for a class of which the site has no image."""
    has_patient_ids: bool
    geometry: ImageGeometry | None
    view_count: PositiveInt = 1
    """The median over the cases. Unlike `geometry`, it is also sent when a run resumes."""
    overlaps: dict[Overlap, PositiveInt]
    """How many are in more than one of train, val and test."""
    spent_epsilon: NonNegativeFloat = 0


class PrepareRequest(BaseRequest):
    """Check the participants and decode the run's images, so that errors precede training."""

    kind: Literal["prepare"] = "prepare"
    participants: Participants
    spec: EncoderSpec
    training: Cohort
    evaluation: Cohort
    epsilon: Epsilon | None = None
    baseline_encoder: EncoderRef | None = None
    """The initial encoder, which the site keeps for its local baseline in the last task."""

    def list_encoders(self) -> list[EncoderRef]:
        return [self.baseline_encoder] if self.baseline_encoder else []

    def get_epsilon(self) -> float | None:
        return self.epsilon


class TrainRequest(BaseRequest, TrainingParameters):
    """Train a student against `encoder`, the teacher."""

    kind: Literal["train"] = "train"
    cohort: Cohort = Field(min_length=1)
    code: Digest
    early_stopping: bool = False
    """Whether `epochs` is a maximum, and the student is the best epoch's on validation images."""

    def list_encoders(self) -> list[EncoderRef]:
        return [self.encoder]

    def list_inputs(self) -> list[tuple[Cohort, Split]]:
        splits: list[Split] = ["train", "val"] if self.early_stopping else ["train"]
        return [(self.cohort, split) for split in splits]


class TrainReply(Reply):
    disclosure = (
        "The student's weights, its number of epochs, its losses averaged over several batches "
        "and, for a softmax head, its classifier"
    )

    weights: Digest
    """The coordinator fetches the weights by this digest."""
    losses: tuple[LossTerms, ...] = Field(max_length=10_000)
    """Means over equal intervals of the training."""
    classifier: Head | None
    epochs: PositiveInt | None = None
    """With early stopping, the number that were run."""


class SaveModelRequest(BaseRequest):
    """Write the final model to the site's directory."""

    kind: Literal["keep"] = "keep"
    encoder: EncoderRef
    card: ModelCard
    head: Head
    reference: Reference | None

    def list_encoders(self) -> list[EncoderRef]:
        return [self.encoder]


Request = Annotated[
    InventoryRequest
    | CountRequest
    | PrepareRequest
    | TrainRequest
    | UpdateRequest
    | ThroughputRequest
    | CoarseMomentsRequest
    | RotatedMomentsRequest
    | HeadRequest
    | LabelCheckRequest
    | HarmCheckRequest
    | SiteReportRequest
    | ValidationRequest
    | FindingValidationRequest
    | ScoreRequest
    | RescoreRequest
    | ThresholdRequest
    | BreakdownRequest
    | VarianceRequest
    | StoreStatisticsRequest
    | NoisyMomentsRequest
    | NoisyEvaluationRequest
    | SaveModelRequest,
    Field(discriminator="kind"),
]


def list_weight_digests(request: BaseRequest) -> set[str]:
    return {encoder.weights for encoder in request.list_encoders()}
