"""Coarse moments: the only statistics that the coordinator sees in the features' own basis.

A patient with m of n images moves their mean by m / n. So the step of a mean shrinks with Kish's
effective number of patients, n² / Σ m², which is n if each has one image.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from wardround_client.statistics.class_statistics import ClassStatistics
from wardround_common.arrays import Floats
from wardround_common.models.head import compute_scale
from wardround_common.protocol.statistics import MEAN_ERROR_STEP

_SCALE_STEPS_PER_OCTAVE = 2
# The step of a mean is _STEP_TIMES_COUNT / patients standard deviations, within these bounds.
_STEP_TIMES_COUNT, _MIN_STEP, _MAX_STEP = 270, 1, 8
# Without any within-class variance, only the quantised means can separate the classes.
_CONSTANT_VARIANCE = 2**-24


class CoarseMoments(NamedTuple):
    scale: Floats
    """(width,) within-class standard deviations."""
    means: Floats
    """(classes, width)"""
    mean_errors: Floats
    """(classes,) the mean squared quantisation error of `means`, in units of `scale`."""


def quantize_moments(
    classes: Sequence[ClassStatistics], patients: Sequence[Iterable[str]]
) -> CoarseMoments:
    """`patients` names the patient of each image of each class."""
    square_sums = np.array([sum(m**2 for m in Counter(names).values()) for names in patients])
    counts = np.array([statistics.count for statistics in classes])
    means = np.stack([statistics.mean for statistics in classes])
    scatter = np.sum([statistics.compute_scatter_diagonal() for statistics in classes], axis=0)
    variances = scatter / counts.sum() if scatter.any() else scatter + _CONSTANT_VARIANCE
    octaves = np.log2(compute_scale(variances))
    scale = 2 ** _round_to_step(octaves, 1 / _SCALE_STEPS_PER_OCTAVE)
    # A small class's offset from the site's mean mostly rounds to zero, which bounds its error.
    centre_step = _select_step(counts.sum() ** 2 // square_sums.sum())
    centre = _round_to_step(counts @ means / counts.sum(), scale * centre_step)
    steps = _select_step(counts**2 // square_sums)
    coarse_means = centre + _round_to_step(means - centre, scale * steps[:, None])
    errors = np.mean(((means - coarse_means) / scale) ** 2, axis=1)
    return CoarseMoments(scale, coarse_means, _round_to_step(errors, MEAN_ERROR_STEP))


def _select_step(patient_count: Floats) -> Floats:
    step: Floats = np.clip(_STEP_TIMES_COUNT / patient_count, _MIN_STEP, _MAX_STEP)
    return step


def _round_to_step(values: Floats, step: Floats | float) -> Floats:
    quantized: Floats = np.round(values / step) * step
    return quantized
