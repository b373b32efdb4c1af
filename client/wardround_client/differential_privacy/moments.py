"""Differentially private class means and within-class scatter, in one release."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wardround_client.differential_privacy import gaussian
from wardround_common.arrays import Floats
from wardround_common.protocol.differential_privacy import FeatureScaler, NoisyMoments

_CHUNK_ROWS = 2048
_MAX_ABS_FEATURE = 1e6

# Shares of the cost. The means and the scatter divide the rest.
_COUNT_SHARE = 0.02
_RADIUS_SHARE = 0.01
_CENTRE_SHARE_OF_MEANS = 0.15
_SCATTER_SHARE_RANGE = (0.4, 0.8)
# The scatter is released only if its noise would hide no direction with this share of the variance.
_MAX_HIDDEN_VARIANCE_SHARE = 0.06
_TARGET_MEAN_ERROR = 0.1


@dataclass(frozen=True)
class WeightedFeatures:
    """A cohort's features, read in chunks, with weights that sum to at most 1 for each patient."""

    groups: Sequence[Floats]
    """For each class, (images, features)."""
    weights: Sequence[Floats]
    scaler: FeatureScaler

    def iter_residuals(self, centres: Floats) -> Iterator[tuple[int, Floats, Floats]]:
        """Yield (class index, weights, standardized features minus that class's centre)."""
        for index, (group, weights) in enumerate(zip(self.groups, self.weights, strict=True)):
            for start in range(0, len(group), _CHUNK_ROWS):
                rows = slice(start, start + _CHUNK_ROWS)
                # One NaN or overflow would pass through the noise and reveal its image.
                with np.errstate(all="ignore"):
                    features = np.nan_to_num(self.scaler.transform_features(group[rows]))
                features = features.clip(-_MAX_ABS_FEATURE, _MAX_ABS_FEATURE)
                yield index, weights[rows], features - centres[index]

    def sum_residuals(self, centres: Floats, radius: float) -> Floats:
        """Sum the clipped residuals of each class. The sensitivity is `radius`."""
        sums = np.zeros(centres.shape)
        for index, weights, residuals in self.iter_residuals(centres):
            sums[index] += weights @ gaussian.clip_rows(residuals, radius)
        return sums

    def sum_outer_products(self, centres: Floats, radius: float) -> Floats:
        """Sum the outer products of the clipped residuals. The sensitivity is `radius`²."""
        scatter = np.zeros((centres.shape[1],) * 2)
        for _, weights, residuals in self.iter_residuals(centres):
            rows = gaussian.clip_rows(residuals, radius) * np.sqrt(weights)[:, None]
            scatter += rows.T @ rows
        return scatter

    def sum_log_norms(self, centres: Floats, guess: float, bound: float) -> Floats:
        """Sum log(residual norm / `guess`), clipped to ±`bound`, which is the sensitivity."""
        total = np.zeros(1)
        for _, weights, residuals in self.iter_residuals(centres):
            ratios = np.linalg.norm(residuals, axis=1) / guess
            total += weights @ np.log(ratios.clip(math.exp(-bound), math.exp(bound)))
        return total


def release_counts(weights: Sequence[Floats], cost: float) -> Floats:
    """Release the number of patients in each class. One in several classes is divided over them."""
    return gaussian.add_noise(np.array([float(group.sum()) for group in weights]), 1, cost)


def release_moments(data: WeightedFeatures, cost: float) -> NoisyMoments:
    """Release a cohort's moments by Gaussian mechanisms whose costs sum to `cost`.

    Each step clips about the previous step's noisy estimate: the public centre, the cohort's
    centre, then the class means. So the clipping radius, and with it the noise, keeps shrinking.
    """
    counts = release_counts(data.weights, _COUNT_SHARE * cost).clip(min=1)
    total, width = float(counts.sum()), len(data.scaler.centre)

    def release_radius(centres: Floats, guess: float, bound: float) -> float:
        log_sum = data.sum_log_norms(centres, guess, bound)
        noisy_sum = gaussian.add_noise(log_sum, bound, _RADIUS_SHARE * cost)
        return guess * math.exp(np.clip(noisy_sum[0] / total, -bound, bound))

    remaining_cost = (1 - _COUNT_SHARE - 3 * _RADIUS_SHARE) * cost
    scatter_cost = _select_scatter_share(counts, width, remaining_cost) * remaining_cost
    centre_cost = _CENTRE_SHARE_OF_MEANS * (remaining_cost - scatter_cost)
    sums_cost = remaining_cost - scatter_cost - centre_cost

    centres = np.zeros((len(counts), width))
    radius = release_radius(centres, 1.5 * math.sqrt(width), 1.5)
    total_sum = gaussian.add_noise(
        data.sum_residuals(centres, radius).sum(axis=0), radius, centre_cost
    )
    # James-Stein shrinkage: in a small cohort the noise is as long as the centre itself.
    noise_energy = width * gaussian.compute_noise_std(radius, centre_cost) ** 2
    energy = max(float(total_sum @ total_sum), noise_energy)
    centres += total_sum / total * (1 - noise_energy / energy)

    radius = 1.1 * release_radius(centres, 0.6 * radius, 1)
    sums = gaussian.add_noise(data.sum_residuals(centres, radius), radius, sums_cost)
    sum_variance = gaussian.compute_noise_std(radius, sums_cost) ** 2
    means = centres + sums / counts[:, None]

    radius = 0.9 * release_radius(means, 0.8 * radius, 0.7)
    scatter, scatter_variance = None, 0.0
    if scatter_cost:
        noisy = gaussian.add_noise(data.sum_outer_products(means, radius), radius**2, scatter_cost)
        scatter = ((noisy + noisy.T) / 2).astype(np.float32)
        scatter_variance = gaussian.compute_noise_std(radius**2, scatter_cost) ** 2 / 2
    return NoisyMoments(
        counts=counts,
        sums=counts[:, None] * means,
        sum_variances=np.full(len(counts), sum_variance),
        squared_radii=total * radius**2,
        scatter=scatter,
        scatter_count=total if scatter_cost else 0,
        scatter_variance=scatter_variance,
    )


def _select_scatter_share(counts: Floats, width: int, cost: float) -> float:
    """Give the scatter what the means do not need, or nothing if its noise would drown it."""
    min_share, max_share = _SCATTER_SHARE_RANGE
    if math.sqrt(width / (2 * max_share * cost)) / counts.sum() > _MAX_HIDDEN_VARIANCE_SHARE:
        return 0
    relative_mean_error = math.sqrt(width / cost) / counts.mean()
    return float(np.clip(1 - relative_mean_error / _TARGET_MEAN_ERROR, min_share, max_share))
