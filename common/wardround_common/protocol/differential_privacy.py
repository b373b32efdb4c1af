"""The requests of a plan with `epsilon`. Each reply is a Gaussian mechanism's output."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from wardround_common.arrays import Floats
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.head import Head
from wardround_common.plan_options import Epsilon
from wardround_common.protocol.base import BaseRequest, Reply
from wardround_common.protocol.inventory import Cohort
from wardround_common.protocol.statistics import check_shape
from wardround_common.records import Array, Record

MARGIN_EDGES = 2.0 ** np.arange(-2, 12)
"""Bin edges for the difference between an image's two largest logits."""
MARGIN_BINS = len(MARGIN_EDGES) + 1


class FeatureScaler(Record):
    """A standardization and whitening of features that is computed without any site's data."""

    centre: Array
    """(features,)"""
    scale: Array
    """(features,)"""
    directions: Array
    """(rank, features), orthogonal. One of squared length a is scaled by 1 - a."""

    @model_validator(mode="after")
    def _check_arrays(self) -> Self:
        shapes = (self.centre.shape, self.scale.shape, self.directions.shape[1:])
        if self.centre.ndim != 1 or len(set(shapes)) > 1:
            raise ValueError(f"expected arrays of one width, got {shapes}")
        if any(array.dtype.kind != "f" for _, array in self) or (self.scale <= 0).any():
            raise ValueError("expected floating-point arrays and a positive scale")
        return self

    def transform_features(self, features: Floats) -> Floats:
        """Map (images, features) to the basis of the noisy moments."""
        return self._apply_whitening((features.astype(np.float64) - self.centre) / self.scale)

    def fold_into(self, head: Head) -> Head:
        """Convert a head on standardized features to the same head on the encoder's features."""
        weight = self._apply_whitening(head.weight) / self.scale
        return Head(weight=weight, bias=head.bias - weight @ self.centre)

    def _apply_whitening(self, rows: Floats) -> Floats:
        whitened: Floats = rows - rows @ self.directions.T @ self.directions
        return whitened


class NoisyMoments(Record):
    """Class statistics of standardized features. Every field is additive over tasks and sites."""

    counts: Array
    """(classes,) patients."""
    sums: Array
    """(classes, features): each class's count times its mean."""
    sum_variances: Array
    """(classes,) the variance of the noise in each element of `sums`."""
    squared_radii: PositiveFloat
    """The sum over patients of the squared distance to the class mean, approximately."""
    scatter: Array | None
    """(features, features) within classes. None if there are too few patients to estimate it."""
    scatter_count: NonNegativeFloat
    """The patients behind `scatter`."""
    scatter_variance: NonNegativeFloat
    """The variance of the noise in each off-diagonal element of `scatter`."""


class AccountedRequest(BaseRequest):
    """A request that the site charges to the budget of one split."""

    epsilon: Epsilon
    """The most that the site may have spent afterwards, over all tasks and runs."""
    share: float = Field(gt=0, le=1)
    """The share of the split's remaining budget to spend."""
    encoder: EncoderRef
    cohort: Cohort = Field(min_length=1)

    def get_epsilon(self) -> float:
        return self.epsilon

    def list_encoders(self) -> list[EncoderRef]:
        return [self.encoder]


class NoisyMomentsRequest(AccountedRequest):
    """Release the moments of the training images, once for each task."""

    kind: Literal["noisy-moments"] = "noisy-moments"
    task: PositiveInt
    scaler: FeatureScaler

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        check_shape("scaler.centre", self.scaler.centre, self.encoder.spec.feature_width)
        return self


class NoisyMomentsReply(Reply):
    disclosure = "With Gaussian noise: patient counts, class means and the within-class scatter"

    moments: NoisyMoments
    spent_epsilon: NonNegativeFloat
    """Over all tasks and runs."""


class NoisyEvaluationRequest(AccountedRequest):
    """Release the margins of the validation images, or the confusion counts of the test images."""

    kind: Literal["noisy-evaluation"] = "noisy-evaluation"
    split: Literal["val", "test"]
    head: Head

    @model_validator(mode="after")
    def _check_head(self) -> Self:
        class_count = len(self.head.bias)
        check_shape("weight", self.head.weight, class_count, self.encoder.spec.feature_width)
        check_shape("bias", self.head.bias, class_count)
        if (index := max(class_ref.index for class_ref in self.cohort)) >= class_count:
            raise ValueError(f"class indices must be below {class_count}, got {index}")
        return self


class NoisyCounts(Record):
    counts: Array
    """For "val", (incorrect/correct, MARGIN_BINS). For "test", (cohort, classes) integers."""
    noise_variance: NonNegativeFloat
    """Of each count, before any rounding."""


class NoisyEvaluationReply(Reply):
    disclosure = (
        "With Gaussian noise: a histogram of validation margins, or confusion rows of test images"
    )

    result: NoisyCounts | None
    """None if the split's budget is spent."""
    spent_epsilon: NonNegativeFloat
