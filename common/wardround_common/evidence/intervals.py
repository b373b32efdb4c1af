"""Confidence intervals from an estimate and its variance."""

from statistics import NormalDist
from typing import NamedTuple

from wardround_common import metrics

Interval = tuple[float, float]


class Proportion(NamedTuple):
    value: float
    effective_count: float
    """The number of independent trials that would give the same variance."""

    @classmethod
    def from_variance(cls, value: float, variance: float, patient_count: float) -> "Proportion":
        """With no variance, as at 0 or 1, treat each patient's images as one trial."""
        patient_count = max(1, patient_count)
        # Rounding error must not pass for a variance.
        if variance < 1e-14 or not 0 < value < 1:
            return cls(value, patient_count)
        # The sandwich estimator is biased low by this factor.
        correction = (patient_count - 1) / patient_count
        return cls(value, max(1, correction * value * (1 - value) / variance))

    def estimate_variance(self) -> float:
        """Add one success and one failure, so that the variance is positive at 0 and 1."""
        count = self.effective_count + 2
        value = (self.value * self.effective_count + 1) / count
        return value * (1 - value) / count

    def compute_interval(self, z: float = metrics.Z_95) -> Interval:
        interval = metrics.compute_wilson_interval(self.value, max(1, self.effective_count), z)
        assert interval
        return interval


def compute_normal_interval(value: float, variance: float, low: float, high: float) -> Interval:
    half_width = metrics.Z_95 * variance**0.5
    return max(low, value - half_width), min(high, value + half_width)


def is_significantly_lower(lower: Proportion, higher: Proportion, test_count: int = 1) -> bool:
    """Whether Newcombe's interval of the difference excludes 0, at a level of 5% / `test_count`."""
    z = NormalDist().inv_cdf(1 - 0.025 / test_count)
    margins = (
        lower.compute_interval(z)[1] - lower.value,
        higher.value - higher.compute_interval(z)[0],
    )
    return bool(higher.value - lower.value > (margins[0] ** 2 + margins[1] ** 2) ** 0.5)
