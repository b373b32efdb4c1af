"""Estimate a class's mean from its quantised mean, by a Wiener filter.

Quantisation error is spread evenly over all axes, and can be many times the distance between
classes. Classes differ mostly on the axes on which their images vary, so the filter keeps those.
"""

import numpy as np

from wardround_common.arrays import Floats
from wardround_common.protocol.statistics import MEAN_ERROR_STEP

# Candidates for the ratio of an offset's variance to the within-class variance, on every axis.
_VARIANCE_RATIOS = np.logspace(-2, 4, 49)[:, None]


def denoise_offset(offset: Floats, error: float, eigenvalues: Floats) -> Floats:
    """Return the posterior mean of `offset`, under the variance ratio of highest likelihood.

    Args:
        offset: (width,) a quantised mean minus the centre of the other classes, on the axes of
            the within-class covariance.
        error: The mean squared quantisation error of `offset`.
        eigenvalues: (width,) the variances along those axes.
    """
    signals = _VARIANCE_RATIOS * eigenvalues
    # `error` is rounded, so its true value may be half a step larger.
    variances = signals + error + MEAN_ERROR_STEP / 2
    best = np.argmin(np.sum(np.log(variances) + offset**2 / variances, axis=1))
    denoised: Floats = offset * signals[best] / variances[best]
    return denoised
