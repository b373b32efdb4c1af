"""The stored comparison of the federated model with a model of one site's data alone."""

from typing import Literal

from wardround_common.records import Record

BASELINE_DESCRIPTION = (
    "The local baseline is linear discriminant analysis on the features of the run's initial "
    "encoder, fitted at the site on its own training images alone, with the shrinkage chosen on "
    "its validation images. It is not a fine-tuned network. It chooses among the site's classes, "
    "and the federated model among all classes. Both are scored by balanced accuracy on the same "
    "test images."
)


class BaselineComparison(Record):
    """Balanced accuracies on a site's test images, as fractions."""

    classes: tuple[str, ...]
    """The classes that the site trained on and has enough test patients of."""
    patient_count: int
    local: float | None
    """None, as is `federated`, if it would reveal a suppressed confusion row."""
    federated: float | None
    difference: float
    """Federated minus local."""
    interval: tuple[float, float]
    """95%, of the paired difference, clustered by patient."""
    outcome: Literal["gain", "inconclusive", "loss"]
    """Whether the interval lies above zero, contains it, or lies below it."""
