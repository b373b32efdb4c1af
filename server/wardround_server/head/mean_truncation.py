"""Limit the number of dimensions in which a class's exact mean reaches the head.

Shrinkage is invertible: with reference images, an attacker multiplies the weights by S + λI and
has the class means again. An image moves a mean of n images by 1 / n of its deviation in each of k
dimensions, so members stand out by up to sqrt(k / n) standard deviations. Truncation bounds k / n.
"""

import numpy as np

from wardround_common.arrays import Floats, Integers

AXES_PER_IMAGE = 1.5
"""docs/security.md has the measured AUCs."""
# Far above the fixed-point error of the moments, which depends on the secret rotation.
_TOLERANCE = 1e-7
# Each basis class reveals two more dimensions of a mean, so their number follows its image count.
_IMAGES_PER_BASIS_CLASS, _MAX_BASIS_CLASSES = 8, 8


def count_exact_axes(eigenvalues: Floats, counts: Integers) -> Integers:
    """Return the (classes,) numbers of leading axes to keep, given descending `eigenvalues`.

    Axes with equal eigenvalues are arbitrary, so a class keeps all of them or none.
    """
    limits = np.minimum(AXES_PER_IMAGE * counts, len(eigenvalues)).astype(int)
    first_dropped = np.append(eigenvalues, -np.inf)[limits]
    axis_counts: Integers = (eigenvalues > first_dropped[:, None] + _TOLERANCE).sum(axis=1)
    return axis_counts


def truncate_means(
    means: Floats, coarse_means: Floats, counts: Integers, axis_counts: Integers
) -> Floats:
    """Past a class's leading axes, project its mean onto directions that are already released.

    A head depends only on differences between competing classes, so each mean is an offset from
    the largest class's. The directions are the class's own quantised offset, and the quantised and
    truncated offsets of the next largest classes. Classes differ from the largest in correlated
    ways, so those recover much of what the truncation removes.

    Args:
        means: (classes, width) exact means of competing classes on the covariance's axes, by
            descending eigenvalue.
        coarse_means: (classes, width) the published, quantised means on the same axes.
        counts: (classes,) training images. A class with none has only a quantised mean.
        axis_counts: (classes,) from `count_exact_axes`.
    """
    anchor, *others = np.argsort(-counts, kind="stable")
    starts = np.where(counts > 0, axis_counts, axis_counts[anchor])
    coarse_offsets, offsets = coarse_means - coarse_means[anchor], np.zeros(means.shape)
    for index in others:
        start, offset = starts[index], means[index] - means[anchor]
        basis_classes = others[: min(counts[index] // _IMAGES_PER_BASIS_CLASS, _MAX_BASIS_CLASSES)]
        directions = np.vstack([coarse_offsets[[index, *basis_classes]], offsets[basis_classes]])
        offsets[index] = np.append(
            offset[:start], _project_onto_span(offset[start:], directions[:, start:])
        )
    truncated: Floats = means[anchor] + offsets
    return truncated


def _project_onto_span(vector: Floats, directions: Floats) -> Floats:
    """Project `vector` onto the span of the rows of `directions`, which may be dependent."""
    _, singular_values, axes = np.linalg.svd(directions, full_matrices=False)
    basis = axes[singular_values > _TOLERANCE]
    projection: Floats = basis.T @ (basis @ vector)
    return projection
