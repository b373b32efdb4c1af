"""The step of a quantised class mean."""

import numpy as np
import pytest

from wardround_client.statistics.class_statistics import FeatureStatistics
from wardround_client.statistics.quantization import quantize_moments


@pytest.mark.parametrize(
    ("patients", "expected_step"),
    [
        (list(range(270)), 1),
        (list(range(90)) * 3, 3),
        ([0] * 100 + list(range(1, 171)), 8),
    ],
)
def test_step_of_mean_follows_effective_number_of_patients(patients, expected_step):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(270, 200)) + rng.uniform(-20, 20, size=200)
    coarse = quantize_moments([FeatureStatistics(features)], [map(str, patients)])
    levels = np.unique((coarse.means / coarse.scale).round(6))
    assert np.diff(levels).min() == pytest.approx(expected_step)
