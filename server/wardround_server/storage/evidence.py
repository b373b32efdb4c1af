"""What a task's entry stores for the study's evidence. Field names are stored data."""

from pydantic import Field

from wardround_common.evidence.predictions import Counts
from wardround_common.records import Array, Record


class ClassSizes(Record):
    """The (train, val, test) sizes of one class at one site. An unused split has zero."""

    images: tuple[int, int, int]
    patients: tuple[int, int, int]


class Threshold(Record):
    class_index: int
    target_sensitivity: float | None
    cutoff_bin: int | None = None
    """The lowest positive score bin. None, like the next two, if too few patients validate."""
    probability: float | None = None
    validation_sensitivity: float | None = None


class Measurements(Record):
    """Measured at one pool of sites after the plan's last task."""

    variances: dict[str, Array]
    site_variances: dict[str, dict[str, Array]]
    site_threshold_counts: dict[str, Array]
    """By site: (thresholds that are set, negative/positive, below/above)."""
    patient_counts: Counts | None
    """None if no class is combined, so that they equal the counts by image."""
    uncombined_classes: tuple[int, ...]
    subgroup_counts: Array
    """(the subgroups of all attributes, classes, correct images/images/patients)"""


class ExternalPool(Record):
    counts: Counts
    measurements: Measurements | None


class StoredEvidence(Record):
    sizes: dict[str, dict[int, ClassSizes]]
    """By site and class index."""
    grades: tuple[int, ...] | None
    """The grade of each class, from zero, if they are ordered."""
    thresholds: tuple[Threshold, ...] = ()
    subgroups: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The names of each attribute's subgroups."""
    measurements: Measurements | None = None
    """At the sites that are not external."""
    external: ExternalPool | None = None
