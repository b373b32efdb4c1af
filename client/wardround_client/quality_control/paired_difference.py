"""The difference in balanced accuracy between two models on the same images."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray


class PairedResults(NamedTuple):
    """For each image of one class: its patient, and whether each model is correct."""

    patients: Sequence[str]
    first: NDArray[np.bool_]
    second: NDArray[np.bool_]


class Difference(NamedTuple):
    estimate: float
    lower: float
    upper: float


def compute_paired_difference(
    classes: Sequence[PairedResults], confidence: float = 0.95
) -> Difference:
    """Return the first model's balanced accuracy minus the second's, with a two-sided interval.

    The variance is the sandwich estimate with patients as clusters, also across classes. Each
    class needs at least two patients.
    """
    influences: dict[str, float] = defaultdict(float)
    means, variance = [], 0.0
    for patients, first, second in classes:
        differences, patient_count = first.astype(np.float64) - second, len(set(patients))
        means.append(float(differences.mean()))
        weight = (patient_count / (patient_count - 1)) ** 0.5 / len(patients)
        for patient, residual in zip(patients, differences - means[-1], strict=True):
            influences[patient] += weight * residual
        # One more discordant patient, as in Agresti and Min (2005). Without it, a few patients on
        # whom the models agree would give an interval of zero width.
        variance += 1 / (patient_count + 2) ** 2
    variance += sum(value**2 for value in influences.values())
    half_width = float(scipy.special.ndtri((1 + confidence) / 2) * variance**0.5 / len(classes))
    estimate = fmean(means)
    return Difference(estimate, max(-1.0, estimate - half_width), min(1.0, estimate + half_width))
