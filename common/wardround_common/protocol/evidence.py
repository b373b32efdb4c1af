"""The rounds that measure what a clinical study reports beside its headline metrics."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from wardround_common import metrics
from wardround_common.evidence.predictions import Counts
from wardround_common.evidence.subgroups import MAX_ATTRIBUTES, Attribute
from wardround_common.evidence.variances import get_variance_shapes
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.head import Head
from wardround_common.names import Name
from wardround_common.protocol.aggregation import ArraySpec, Layout, MaskedReply
from wardround_common.protocol.base import Split
from wardround_common.protocol.evaluation import GroupScores, ModelRequest
from wardround_common.protocol.inventory import Cohort
from wardround_common.records import Array, Record

MAX_RESCORED_MODELS = 3
PATIENT_PREFIX = "patient_"
_VARIANCE_FRACTION_BITS = 48


def get_site_variance_shapes(class_count: int, cutoff_count: int) -> dict[str, tuple[int, ...]]:
    """Return the variances of the metrics that are reported for single sites."""
    shapes = get_variance_shapes(class_count, cutoff_count) | {"task_accuracy_sum": (1,)}
    pooled_only = ("auroc", "class_auroc", "calibration_error", "kappa")
    return {name: shape for name, shape in shapes.items() if name not in pooled_only}


class ThresholdRequest(ModelRequest):
    """Bin the score of each of `classes` on its own validation images."""

    kind: Literal["threshold"] = "threshold"
    classes: tuple[NonNegativeInt, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        _check_class_indices("classes", self.classes, self.class_count)
        return self

    def list_inputs(self) -> list[tuple[Cohort, Split]]:
        return [(self.scope.evaluation, "val")]

    def get_layout(self) -> Layout:
        return {"histograms": ArraySpec((len(self.classes), metrics.SCORE_BINS))}


class ThresholdReply(MaskedReply):
    disclosure = "Masked: score histograms of the validation images of classes with a target"


class _BreakdownFields(ModelRequest):
    combined_classes: tuple[NonNegativeInt, ...]
    """The classes in which a patient's images are merged. If none, patients are not counted."""
    attributes: tuple[Attribute, ...] = Field(max_length=MAX_ATTRIBUTES)

    @model_validator(mode="after")
    def _check_combined_classes(self) -> Self:
        _check_class_indices("combined_classes", self.combined_classes, self.class_count)
        return self

    @property
    def subgroup_shape(self) -> tuple[int, int, int]:
        """(the subgroups of all attributes, classes, correct images/images/patients)"""
        return sum(len(item.list_groups()) for item in self.attributes), self.class_count, 3


class BreakdownRequest(_BreakdownFields):
    """Count the test results by patient and by subgroup."""

    kind: Literal["breakdown"] = "breakdown"

    def get_layout(self) -> Layout:
        shapes = Counts.get_shapes(self.class_count) if self.combined_classes else {}
        shapes["subgroups"] = self.subgroup_shape
        return {name: ArraySpec(shape) for name, shape in shapes.items()}


class BreakdownReply(MaskedReply):
    disclosure = (
        "Masked: the confusion matrix and score histograms of test patients, and correct counts "
        "for the subgroups that the plan names, in cells above the evaluation floor"
    )


class VarianceRequest(_BreakdownFields):
    """Sum the test patients' squared influences on the metrics of the pooled counts given."""

    kind: Literal["variance"] = "variance"
    image_counts: Counts
    patient_counts: Counts | None
    subgroup_counts: Array
    cutoffs: dict[NonNegativeInt, Annotated[int, Field(ge=0, lt=metrics.SCORE_BINS)]]
    """The lowest positive score bin, by class index."""
    grades: tuple[NonNegativeInt, ...] | None

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        _check_class_indices("cutoffs", tuple(self.cutoffs), self.class_count)
        if self.grades and sorted(self.grades) != list(range(self.class_count)):
            raise ValueError(f"grades must be a permutation of {self.class_count} indices")
        arrays = [(self.subgroup_counts, self.subgroup_shape)] + [
            (getattr(counts, name), shape)
            for counts in filter(None, (self.image_counts, self.patient_counts))
            for name, shape in Counts.get_shapes(self.class_count).items()
        ]
        for array, shape in arrays:
            if array.shape != shape or (array < 0).any():
                raise ValueError(f"expected non-negative counts of shape {shape}")
        return self

    def get_layout(self) -> Layout:
        shapes = get_variance_shapes(self.class_count, len(self.cutoffs))
        if self.patient_counts:
            patient_shapes = get_variance_shapes(self.class_count, 0)
            shapes |= {PATIENT_PREFIX + name: shape for name, shape in patient_shapes.items()}
        shapes["subgroup_accuracy"] = self.subgroup_shape[:1]
        shapes["subgroup_sensitivity"] = self.subgroup_shape[:2]
        return {name: ArraySpec(shape, _VARIANCE_FRACTION_BITS) for name, shape in shapes.items()}


class VarianceReply(MaskedReply):
    disclosure = (
        "Rounded variances of the site's published test metrics, and its counts at each threshold "
        "in the published cells. Masked: its rounded shares of the pooled metrics' variances"
    )

    variances: dict[Name, Array] = Field(max_length=32)
    threshold_counts: Array
    """(cutoffs, negative/positive, below/above)"""


class EarlierModel(Record):
    encoder: EncoderRef
    head: Head


class RescoreRequest(ModelRequest):
    """Score earlier models on test images that have changed. The first is `encoder` and `head`."""

    kind: Literal["rescore"] = "rescore"
    further_models: tuple[EarlierModel, ...] = Field(max_length=MAX_RESCORED_MODELS - 1)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if any(len(model.head.bias) != self.class_count for model in self.further_models):
            raise ValueError(f"every head must have {self.class_count} classes")
        return self

    def list_models(self) -> list[EarlierModel]:
        return [EarlierModel(encoder=self.encoder, head=self.head), *self.further_models]

    def list_encoders(self) -> list[EncoderRef]:
        return [model.encoder for model in self.list_models()]

    def get_layout(self) -> Layout:
        return {}


class RescoreReply(MaskedReply):
    disclosure = (
        "For up to three earlier models: correct counts and confusion rows of the current test "
        "images, for cells above the evaluation floor"
    )

    models: tuple[tuple[GroupScores, ...], ...]


def _check_class_indices(name: str, indices: tuple[int, ...], class_count: int) -> None:
    if len(set(indices)) < len(indices) or max(indices, default=0) >= class_count:
        raise ValueError(f"{name} must be distinct indices below {class_count}, got {indices}")
