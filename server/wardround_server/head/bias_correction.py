"""Bias correction. LDA puts each boundary halfway, as though all classes had the same spread."""

import numpy as np
import scipy

from wardround_common.arrays import Floats

# The normal tail at z is close to the logistic tail at 1.7 z.
_LOGISTIC_SLOPE = 1.7
# Keeps a boundary away from a class whose images are all alike.
_MIN_VARIANCE_RATIO = 0.01


def fit_bias_shifts(margins: Floats, variances: Floats) -> Floats:
    """Return the (classes,) bias shifts that minimise the estimated share of misclassified images.

    An image's margin over class j is its own class's logit minus j's.

    Args:
        margins: (classes, classes) the mean margin of each class's images over each class.
        variances: (classes, classes) the variances of those margins.
    """
    variances = np.maximum(variances, 0)
    deviations = np.sqrt(np.maximum(variances, _MIN_VARIANCE_RATIO * variances.T))
    is_pair = (deviations > 0) & ~np.eye(len(margins), dtype=bool)
    if not is_pair.any():
        return np.zeros(len(margins))
    unit = np.median(deviations[is_pair])
    slopes = _LOGISTIC_SLOPE / np.where(is_pair, deviations, 1)

    def compute_log_error(shifts: Floats) -> tuple[float, Floats]:
        shifted_margins = margins + unit * (shifts[:, None] - shifts)
        log_tails = np.where(is_pair, -slopes * shifted_margins, -np.inf)
        gradients = unit * slopes * scipy.special.softmax(log_tails)
        return scipy.special.logsumexp(log_tails), gradients.sum(axis=0) - gradients.sum(axis=1)

    start = np.zeros(len(margins))
    optimum = scipy.optimize.minimize(compute_log_error, start, jac=True, method="L-BFGS-B")
    shifts: Floats = unit * optimum.x
    return shifts
