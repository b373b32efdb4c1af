"""LDA from pooled moments. It is equivariant under rotation, so any basis serves."""

import numpy as np
import scipy

from wardround_common.arrays import Floats, Integers
from wardround_common.task_types import SINGLE_LABEL, TaskType
from wardround_server.head.mean_denoising import denoise_offset
from wardround_server.head.mean_truncation import count_exact_axes, truncate_means

SHRINKAGES = tuple(2 ** (step / 2) for step in range(-7, 21))
"""From 0.09 to 1,024, in units of the within-class variance."""
# The leakage of a head's logits follows its effective degrees of freedom per training image.
# docs/security.md has the measured AUCs.
_MAX_DEGREES_PER_IMAGE = 0.15


class Discriminant:
    """Solves (S + λI) W = M - centre with equal priors, for any shrinkage λ.

    Args:
        means: (classes, width) exact class means. M is these after `truncate_means`.
        coarse_means: (classes, width) the quantised class means.
        second_moment: (width, width) the mean of x xᵀ over the counted images.
        counts: (classes,) images in `second_moment`. A class with none has only a mean.
        task_type: Groups the classes that compete. A class's centre is the mean of its group.
        mean_errors: (classes,) mean squared quantisation errors. If given, the mean of a class
            with no images is denoised.
    """

    def __init__(
        self,
        means: Floats,
        coarse_means: Floats,
        second_moment: Floats,
        counts: Integers,
        task_type: TaskType = SINGLE_LABEL,
        mean_errors: Floats | None = None,
    ) -> None:
        self.means, self._counts = means, counts
        self._groups = task_type.group_classes(len(means))
        covariance = second_moment - (means.T * counts / counts.sum()) @ means
        eigenvalues, axes = scipy.linalg.eigh(covariance, overwrite_a=True, driver="evd")
        self._eigenvalues, self._axes = np.maximum(eigenvalues[::-1], 0), axes[:, ::-1].copy()
        self._axis_counts = count_exact_axes(self._eigenvalues, counts)
        arguments = (means @ self._axes, coarse_means @ self._axes, counts, self._axis_counts)
        truncated = np.vstack(
            [truncate_means(*(array[group] for array in arguments)) for group in self._groups]
        )
        if mean_errors is not None and not counts.all():
            centre = truncated[counts > 0].mean(axis=0)
            for index in np.flatnonzero(counts == 0):
                offset = coarse_means[index] @ self._axes - centre
                denoised = denoise_offset(offset, mean_errors[index], self._eigenvalues)
                truncated[index] = centre + denoised
        self._centres = truncated[self._groups].mean(axis=1).repeat(self._groups.shape[1], axis=0)
        self._targets = truncated - self._centres

    def solve_weights(self, shrinkage: float) -> Floats:
        """Return (classes, width)."""
        weights: Floats = self._targets / (self._eigenvalues + shrinkage) @ self._axes.T
        return weights

    def solve_biases(self, shrinkage: float) -> Floats:
        weights = self._targets / (self._eigenvalues + shrinkage)
        biases: Floats = -(weights * (self._targets + 2 * self._centres)).sum(axis=1) / 2
        return biases

    def select_shrinkage(self) -> float:
        """Return the least shrinkage that keeps membership inference weak.

        It is chosen in the secret basis, because several candidate heads leak more than one.
        """
        eigenvalues = self._eigenvalues[: self._axis_counts.max()]
        max_degrees = _MAX_DEGREES_PER_IMAGE * self._counts[self._groups].sum(axis=1).mean()
        for shrinkage in SHRINKAGES:
            if np.sum(eigenvalues / (eigenvalues + shrinkage)) <= max_degrees:
                return shrinkage
        return SHRINKAGES[-1]
