"""Requests that a site answers alone, with a verdict or with one aggregate comparison."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.head import Head
from wardround_common.names import MAX_CLASSES
from wardround_common.protocol.base import BaseRequest, Reply, Split
from wardround_common.protocol.inventory import Cohort
from wardround_common.records import Record


class QualityControlRequest(BaseRequest):
    """Applies the model (`encoder`, `head`) to images of `cohort`."""

    task: PositiveInt
    encoder: EncoderRef
    head: Head
    cohort: Cohort = Field(min_length=1)

    @model_validator(mode="after")
    def _check_cohort(self) -> Self:
        _check_indices(self.cohort, self.head)
        return self

    @property
    def class_count(self) -> int:
        return len(self.head.bias)

    def list_encoders(self) -> list[EncoderRef]:
        return [self.encoder]


class LabelCheckRequest(QualityControlRequest):
    """Find the pairs of classes whose training labels contradict the committed model."""

    kind: Literal["check-labels"] = "check-labels"

    def list_inputs(self) -> list[tuple[Cohort, Split]]:
        return [(self.cohort, "train")]


class LabelCheckReply(Reply):
    disclosure = (
        "Which pairs of classes look swapped under the current model, among the classes above the "
        "evaluation floor"
    )

    swapped_pairs: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = Field(
        max_length=MAX_CLASSES**2
    )


class HarmCheckRequest(QualityControlRequest):
    """Compare a task's model with the committed one on validation images."""

    kind: Literal["check-harm"] = "check-harm"
    previous_encoder: EncoderRef
    previous_head: Head
    """Its classes are the first rows of `head`."""
    shared_classes: tuple[NonNegativeInt, ...]
    """The classes that the task's site supplies too."""

    @model_validator(mode="after")
    def _check_previous_head(self) -> Self:
        _check_indices(self.cohort, self.previous_head)
        return self

    def list_encoders(self) -> list[EncoderRef]:
        return [self.encoder, self.previous_encoder]

    def list_inputs(self) -> list[tuple[Cohort, Split]]:
        return [(self.cohort, "val")]


class HarmCheckReply(Reply):
    disclosure = (
        "Which classes, if any, a new model harms beyond noise on validation images, among the "
        "classes above the evaluation floor"
    )

    harmed_classes: tuple[NonNegativeInt, ...] = Field(max_length=MAX_CLASSES)


class SiteReportRequest(QualityControlRequest):
    """Compare the final model with a local baseline on test images, and write the site's report."""

    kind: Literal["site-report"] = "site-report"
    class_names: tuple[str, ...]
    baseline_encoder: EncoderRef
    training: Cohort
    """The classes of `cohort` that the baseline is fitted on."""
    return_accuracies: bool
    """False if they would reveal a suppressed confusion row."""

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if len(self.class_names) != self.class_count:
            raise ValueError(f"expected {self.class_count} names, got {len(self.class_names)}")
        if not all(class_ref in self.cohort for class_ref in self.training):
            raise ValueError("training must be a subset of cohort")
        _check_indices(self.training, self.head)
        return self

    def list_encoders(self) -> list[EncoderRef]:
        return [self.encoder, self.baseline_encoder] if self.training else [self.encoder]

    def list_inputs(self) -> list[tuple[Cohort, Split]]:
        return [(self.training, "train"), (self.training, "val"), (self.training, "test")]


class BaselineScores(Record):
    """Balanced accuracies of the federated model and the local baseline."""

    classes: tuple[NonNegativeInt, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    patient_count: PositiveInt
    local: float | None = Field(ge=0, le=1)
    federated: float | None = Field(ge=0, le=1)
    difference: float = Field(ge=-1, le=1)
    interval: tuple[float, float]

    @property
    def outcome(self) -> Literal["gain", "inconclusive", "loss"]:
        lower, upper = self.interval
        return "gain" if lower > 0 else "loss" if upper < 0 else "inconclusive"


class SiteReportReply(Reply):
    disclosure = (
        "The difference in test balanced accuracy between the final model and the local baseline, "
        "with its interval and patient count, over the classes above the evaluation floor. Both "
        "accuracies, unless a confusion row of the site is suppressed"
    )

    scores: BaselineScores | None
    """None if fewer than two classes can be compared."""


def _check_indices(cohort: Cohort, head: Head) -> None:
    indices = [class_ref.index for class_ref in cohort]
    if len(set(indices)) < len(indices) or any(index >= len(head.bias) for index in indices):
        raise ValueError(f"class indices must be distinct and below {len(head.bias)}: {indices}")
