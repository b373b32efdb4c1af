"""The three aggregation rounds that solve a head, for one or two encoders at once.

Arrays have one row per class of the model. A site's rows are zero for the classes that it lacks.
Each site divides by the pooled counts, so that a sum is a mean and its range is independent of
the number of images.
"""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from wardround_common.io.hashing import hash_bytes
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.protocol.aggregation import (
    AggregationRequest,
    ArraySpec,
    Hex,
    Layout,
    MaskedReply,
    StoredClass,
)
from wardround_common.protocol.base import BaseRequest, Split
from wardround_common.protocol.inventory import Cohort
from wardround_common.records import Array

MEAN_ERROR_STEP = 1 / 32
"""A site rounds the mean squared error of each quantised mean to a multiple of this."""
MAX_ENCODERS = 2
"""A student and its teacher."""


def check_shape(name: str, array: Array, *shape: int) -> None:
    if array.shape != shape or array.dtype.kind not in "if":
        raise ValueError(
            f"{name} must be numbers of shape {shape}, got {array.dtype} {array.shape}"
        )


class StatisticsRequest(AggregationRequest):
    encoders: tuple[EncoderRef, ...] = Field(min_length=1, max_length=MAX_ENCODERS)
    width: PositiveInt
    """The head reads the last `width` features."""
    counts: Array
    """(classes,) training images of all participants together."""

    @model_validator(mode="after")
    def _check_counts_and_width(self) -> Self:
        check_shape("counts", self.counts, self.counts.size)
        for spec in (encoder.spec for encoder in self.encoders):
            if self.width not in (widths := (spec.feature_width, spec.embedding_width)):
                raise ValueError(f"width must be one of {widths}, got {self.width}")
        return self

    @property
    def class_count(self) -> int:
        return len(self.counts)

    def list_encoders(self) -> list[EncoderRef]:
        return list(self.encoders)

    def list_inputs(self) -> list[tuple[Cohort, Split]]:
        stored = tuple(item.class_ref for item in self.scope.stored)
        # A stored class's training images were recorded when its statistics were computed.
        # Its validation images measure how far the stored mean has drifted.
        return [(self.scope.training, "train"), (stored, "val")]

    def hash_solve(self) -> bytes:
        """Identify the solve: the same in its three rounds, and different for any other inputs."""
        encoders = b"".join(encoder.encode() for encoder in self.encoders)
        return hash_bytes(self.round.encode() + encoders).encode()


class CoarseMomentsRequest(StatisticsRequest):
    """Round 1: quantised moments, which standardise the features in the later rounds."""

    kind: Literal["coarse-moments"] = "coarse-moments"

    def get_layout(self) -> Layout:
        encoder_count = len(self.encoders)
        return {
            "variances": ArraySpec((encoder_count, self.width), 32),
            "means": ArraySpec((encoder_count, self.class_count, self.width), 32),
            "mean_errors": ArraySpec((encoder_count, self.class_count), 32),
        }


class CoarseMomentsReply(MaskedReply):
    disclosure = "Masked: each feature's within-class deviation and class means, coarsely quantised"

    sealed_secrets: tuple[Hex, ...] = ()
    """From the leader: the group secret, encrypted for each participant in order."""


class RotatedRequest(StatisticsRequest):
    """Works on Qᵀ (features - origin) / scale, where only the participants know the rotation Q."""

    origins: Array
    """(encoders, width)"""
    scales: Array
    """(encoders, width)"""
    sealed_secrets: tuple[Hex, ...]

    @model_validator(mode="after")
    def _check_bases(self) -> Self:
        check_shape("origins", self.origins, len(self.encoders), self.width)
        check_shape("scales", self.scales, len(self.encoders), self.width)
        if (self.scales <= 0).any() or len(self.sealed_secrets) != len(self.round.participants):
            raise ValueError("expected positive scales and one sealed secret per participant")
        return self


class RotatedMomentsRequest(RotatedRequest):
    """Round 2: exact class means and second moments, in the secret basis."""

    kind: Literal["rotated-moments"] = "rotated-moments"
    coarse_means: Array | None = None
    """(encoders, classes, width) for the leader to rotate. None asks for no second moments."""

    @model_validator(mode="after")
    def _check_coarse_means(self) -> Self:
        if self.coarse_means is not None:
            shape = (len(self.encoders), self.class_count, self.width)
            check_shape("coarse_means", self.coarse_means, *shape)
        return self

    def get_layout(self) -> Layout:
        triangle_size = 0 if self.coarse_means is None else self.width * (self.width + 1) // 2
        means_spec = ArraySpec((len(self.encoders), self.class_count, self.width), 43)
        return {
            "means": means_spec,
            "coarse_means": means_spec,
            "second_moments": ArraySpec((len(self.encoders), triangle_size), 43),
        }


class RotatedMomentsReply(MaskedReply):
    disclosure = (
        "Masked: exact and quantised class means and the second-moment matrix, in the secret basis"
    )


class HeadRequest(RotatedRequest):
    """Round 3: rotate the solved weights back, and measure each class's margins under them."""

    kind: Literal["head"] = "head"
    rotated_weights: Array
    """(encoders, classes, width), with a root mean square near 1."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        shape = (len(self.encoders), self.class_count, self.width)
        check_shape("rotated_weights", self.rotated_weights, *shape)
        return self

    def get_layout(self) -> Layout:
        # Entry (c, j) is a moment of logit c minus logit j over the images of class c, / width.
        spec = ArraySpec((len(self.encoders), self.class_count, self.class_count), 40)
        return {"margin_means": spec, "margin_squares": spec}


class HeadReply(MaskedReply):
    disclosure = "The head's weights. Masked: the mean and mean square of each class's margins"

    weights: Array | None = None
    """From the leader: `rotated_weights` in the standardised basis."""


class StoreStatisticsRequest(BaseRequest):
    """Store the statistics of `classes` for a plan without refresh, and delete all others."""

    kind: Literal["shelve"] = "shelve"
    encoder: EncoderRef
    width: PositiveInt
    classes: tuple[StoredClass, ...]

    def list_encoders(self) -> list[EncoderRef]:
        return [self.encoder]
