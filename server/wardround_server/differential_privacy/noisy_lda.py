"""LDA from noisy moments, and its temperature from noisy validation margins."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from wardround_common import metrics
from wardround_common.arrays import Floats
from wardround_common.models.head import Head
from wardround_common.protocol.differential_privacy import MARGIN_EDGES, NoisyMoments

# Noise alone gives eigenvalues up to 2 in units of its spectral radius. Soft thresholding slightly
# below that keeps weak directions, and gives false ones almost no weight.
_EIGENVALUE_THRESHOLD = 1.8


def add_moments(
    total: NoisyMoments | None, moments: NoisyMoments, indices: Sequence[int], class_count: int
) -> NoisyMoments:
    """Add a task's `moments`, whose rows are the classes at `indices`, to the earlier `total`."""
    fields: dict[str, Any] = {}
    for name in ("counts", "sums", "sum_variances"):
        rows = getattr(moments, name)
        fields[name] = np.zeros((class_count, *rows.shape[1:]))
        fields[name][list(indices)] = rows
        if total:
            fields[name][: len(total.counts)] += getattr(total, name)
    for name in ("squared_radii", "scatter", "scatter_count", "scatter_variance"):
        values = [getattr(part, name) for part in (total, moments) if part]
        addends = [value for value in values if value is not None]
        fields[name] = sum(addends) if addends else None
    return NoisyMoments(**fields)


def solve_head(moments: NoisyMoments) -> Head:
    """Solve LDA in the basis of `moments`. Without a scatter, it is the nearest class mean."""
    counts, width = moments.counts, moments.sums.shape[1]
    means = moments.sums / counts[:, None]
    centre = means.mean(axis=0)
    isotropic_variance = moments.squared_radii / counts.sum() / width
    weight, precision_trace = means - centre, float(width)
    if moments.scatter is not None:
        threshold = _EIGENVALUE_THRESHOLD * math.sqrt(moments.scatter_variance * width)
        eigenvalues, directions = scipy.linalg.eigh(
            moments.scatter.astype(np.float64), subset_by_value=(threshold, np.inf)
        )
        variances = (eigenvalues - threshold) / moments.scatter_count
        damping = variances / (variances + isotropic_variance)
        weight = weight - (weight @ directions * damping) @ directions.T
        precision_trace -= damping.sum()
    # Noise lengthens a mean, which would penalize the classes with fewer patients.
    noise_correction = precision_trace * moments.sum_variances / counts**2
    bias = (noise_correction - (weight * (means + centre)).sum(axis=1)) / 2
    return Head(weight=weight / isotropic_variance, bias=bias / isotropic_variance)


def select_temperature(margins: Floats) -> float:
    """Minimize the Brier score of an (incorrect/correct, bins) histogram of top-2 margins.

    Unlike the log-loss it is bounded, so that noise in an empty bin cannot dominate.
    """
    bin_centres = np.append(MARGIN_EDGES, 2 * MARGIN_EDGES[-1]) / math.sqrt(2)
    confidence = scipy.special.expit(bin_centres / metrics.TEMPERATURES[:, None])
    losses = confidence**2 @ margins[0] + (1 - confidence) ** 2 @ margins[1]
    return float(metrics.TEMPERATURES[losses.argmin()])
