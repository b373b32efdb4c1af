"""The model that a site could fit without the federation. It never leaves the site."""

from collections.abc import Sequence

import numpy as np
import scipy

from wardround_client.statistics.class_statistics import FeatureStatistics
from wardround_common import metrics
from wardround_common.arrays import Floats
from wardround_common.models.head import Head, compute_scale

# In units of the within-class variance. The first is chosen if there are no validation images.
_SHRINKAGES = (1, 1 / 64, 1 / 16, 1 / 4, 4, 16, 64, 256)


def fit_local_head(training: Sequence[Floats], validation: Sequence[Floats]) -> Head:
    """Fit LDA with equal priors, and the shrinkage with the least validation log-loss.

    Each argument has one (images, features) array per class.
    """
    classes = [FeatureStatistics(features) for features in training]
    covariance = np.zeros((len(classes[0].mean),) * 2)
    for statistics in classes:
        covariance += statistics.compute_scatter() / sum(map(len, training))
    scale, means = compute_scale(covariance.diagonal()), np.stack([item.mean for item in classes])
    # The least shrinkage is far above the rounding error of float32.
    correlation = (covariance / np.outer(scale, scale)).astype(np.float32)
    centre = means.mean(axis=0)
    targets = ((means - centre) / scale).astype(np.float32)

    def solve_head(shrinkage: float) -> Head:
        matrix = correlation.copy()
        matrix[np.diag_indices_from(matrix)] += shrinkage
        factor = scipy.linalg.cho_factor(matrix.T, overwrite_a=True, check_finite=False)
        weight = scipy.linalg.cho_solve(factor, targets.T, check_finite=False).T / scale
        return Head(weight=weight, bias=-(weight * (means + centre)).sum(axis=1) / 2)

    return min(map(solve_head, _SHRINKAGES), key=lambda head: _compute_log_loss(head, validation))


def _compute_log_loss(head: Head, validation: Sequence[Floats]) -> float:
    """Class-balanced, at the best temperature. On few images it is steadier than accuracy."""
    losses = np.zeros(len(metrics.TEMPERATURES))
    for label, features in enumerate(validation):
        if len(features):
            losses += metrics.sum_log_losses(head.compute_logits(features), label) / len(features)
    return float(losses.min())
