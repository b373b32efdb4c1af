"""The out-of-distribution score behind the `unfamiliar` flag."""

from typing import Self

import numpy as np
import scipy  # Submodules load lazily, so the `status` command does not pay for them.
from pydantic import PositiveFloat, model_validator

from wardround_common.arrays import Floats, Integers
from wardround_common.records import Array, Record

DISTANCE_EDGES = np.geomspace(0.05, 500, 639)
DISTANCE_BINS = len(DISTANCE_EDGES) + 1
_LIMIT_QUANTILE = 0.98


class Reference(Record):
    """Quantised class means and within-class deviations of the last `width` features."""

    means: Array
    """(classes, width)"""
    scale: Array
    """(width,)"""
    limit: PositiveFloat | None = None
    """An image at a greater distance is unfamiliar. None until validation images have set it."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.means.ndim != 2 or self.scale.shape != self.means.shape[1:]:
            raise ValueError(
                "expected (classes, width) means and a (width,) scale, "
                f"got {self.means.shape} and {self.scale.shape}"
            )
        return self

    def compute_distances(self, features: Floats) -> Floats:
        """Return the root-mean-square standardised distance to the nearest class mean."""
        scaled = features[:, -len(self.scale) :] / self.scale
        nearest: Floats = scipy.spatial.distance.cdist(scaled, self.means / self.scale).min(axis=1)
        return nearest / float(len(self.scale) ** 0.5)

    def compute_histogram(self, features: Floats) -> Integers:
        bins = np.searchsorted(DISTANCE_EDGES, self.compute_distances(features))
        return np.bincount(bins, minlength=DISTANCE_BINS)

    def with_limit(self, histogram: Integers) -> "Reference":
        """Set `limit` to the 98th percentile of the validation images' distance `histogram`."""
        if not histogram.any():
            return self
        index = np.searchsorted(histogram.cumsum(), _LIMIT_QUANTILE * histogram.sum())
        limit = float(DISTANCE_EDGES[min(index, len(DISTANCE_EDGES) - 1)])
        return Reference(means=self.means, scale=self.scale, limit=limit)
