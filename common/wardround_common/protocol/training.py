"""A training job's parameters, and the messages of federated averaging and of throughput."""

import math
from typing import Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.head import Head
from wardround_common.plan_options import FEDAVG
from wardround_common.protocol.aggregation import AggregationRequest, ArraySpec, Layout, MaskedReply
from wardround_common.protocol.base import BaseRequest, Reply, Split
from wardround_common.protocol.inventory import Cohort
from wardround_common.protocol.statistics import check_shape
from wardround_common.records import Array, Record
from wardround_common.task_types import OptionalTaskType

MIN_UPDATE_SITES = 2
"""A sum over fewer sites is one site's update."""
PART_LENGTH = 2**21
"""The most encoder weights in one reply, which then takes 16 MiB."""
PROBE_IMAGE_COUNT = 512
"""The most training images, and validation images, that early stopping embeds after an epoch."""
_FRACTION_BITS = 32


class TrainingParameters(Record):
    """The inputs of a training job that do not depend on the site."""

    encoder: EncoderRef
    method: str
    settings: dict[str, JsonValue]
    epochs: PositiveInt
    seed: NonNegativeInt
    task: PositiveInt
    teacher_is_random: bool
    class_count: PositiveInt
    old_counts: Array
    """(old classes,) training images so far."""
    old_means: Array | None
    """(old classes, embedding width) quantised means under the teacher."""
    old_classifier: Head | None
    return_classifier: bool
    task_type: OptionalTaskType = "single-label"
    schedule_range: tuple[float, float] = (0, 1)
    """The part of the learning rate schedule that this job covers."""
    augmentation_strength: float = Field(1, gt=0, le=4)
    """Multiplies the magnitude of each random transform."""


class UpdateRequest(AggregationRequest):
    """Train for one round of `fedavg`, and return one part of the weighted result.

    Part 0 is the loss and the classifier. The others are slices of the encoder's weights. A site
    trains once for all parts.
    """

    kind: Literal["update"] = "update"
    training: TrainingParameters
    round_number: PositiveInt
    total_case_count: PositiveInt
    """The training cases of all participants. A site's share of them weights its result."""
    weight_count: PositiveInt
    """The number of floating-point values in the encoder."""
    part: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_round(self) -> Self:
        training, site_count = self.training, len(self.round.participants)
        if training.method != FEDAVG or training.old_classifier is None:
            raise ValueError(f"expected the method {FEDAVG} and a classifier to start from")
        width = training.encoder.spec.embedding_width
        check_shape("old_classifier", training.old_classifier.weight, self.class_count, width)
        if site_count < MIN_UPDATE_SITES:
            raise ValueError(f"expected at least {MIN_UPDATE_SITES} participants, got {site_count}")
        if self.part >= self.part_count:
            raise ValueError(f"part must be below {self.part_count}, got {self.part}")
        return self

    @property
    def class_count(self) -> int:
        return self.training.class_count

    @property
    def part_count(self) -> int:
        return 1 + math.ceil(self.weight_count / PART_LENGTH)

    @property
    def weight_slice(self) -> slice:
        """The encoder weights in a part other than 0."""
        return slice((self.part - 1) * PART_LENGTH, min(self.part * PART_LENGTH, self.weight_count))

    def select_part(self, part: int) -> Self:
        return self.model_copy(update={"part": part})

    def get_layout(self) -> Layout:
        shapes: dict[str, tuple[int, ...]] = {
            "share": (),
            "loss": (),
            "weight": (self.class_count, self.training.encoder.spec.embedding_width),
            "bias": (self.class_count,),
        }
        if self.part:
            shapes = {"encoder": (self.weight_slice.stop - self.weight_slice.start,)}
        return {name: ArraySpec(shape, _FRACTION_BITS) for name, shape in shapes.items()}

    def list_encoders(self) -> list[EncoderRef]:
        return [self.training.encoder]

    def list_inputs(self) -> list[tuple[Cohort, Split]]:
        return [(self.scope.training, "train")]


class UpdateReply(MaskedReply):
    disclosure = (
        "Masked: the weights and classifier after local training, and the mean loss, each times "
        "the site's share of the training images"
    )


class ThroughputRequest(BaseRequest):
    """Time a few training steps of `encoder` on generated images."""

    kind: Literal["throughput"] = "throughput"
    encoder: EncoderRef

    def list_encoders(self) -> list[EncoderRef]:
        return [self.encoder]


class ThroughputReply(Reply):
    disclosure = "How many generated images its device trains on per second"

    images_per_second: float = Field(ge=1e-6, le=1e9)
