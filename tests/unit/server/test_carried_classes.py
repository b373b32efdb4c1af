"""Heads with classes that only the previous model knows, on generated features."""

from types import SimpleNamespace

import numpy as np
import pytest

from wardround_client.statistics.class_statistics import FeatureStatistics
from wardround_client.statistics.quantization import quantize_moments
from wardround_common.models.head import Head
from wardround_server.head.carried_classes import CarriedClasses
from wardround_server.head.lda import Discriminant
from wardround_server.head.mean_denoising import denoise_offset

WIDTH = 400
EIGENVALUES = WIDTH / np.arange(1, WIDTH + 1) / np.sum(1 / np.arange(1, WIDTH + 1))


@pytest.mark.parametrize("ratio", [0.3, 3])
def test_denoised_offset_is_closer_than_quantised_offset_and_than_zero(ratio):
    rng = np.random.default_rng(0)
    offset = rng.normal(size=WIDTH) * np.sqrt(ratio * EIGENVALUES)
    noisy = offset + rng.normal(size=WIDTH) * np.sqrt(2)
    error = np.sum((denoise_offset(noisy, 2, EIGENVALUES) - offset) ** 2)
    assert error < 0.9 * min(np.sum((noisy - offset) ** 2), np.sum(offset**2))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("image_count", "min_sensitivity"), [(30, 1 / 3), (300, 0.8)])
def test_carried_class_neither_absorbs_other_classes_nor_vanishes(
    seed, image_count, min_sensitivity
):
    """With 30 images, the quantisation step is 8 times the classes' typical offset."""
    rng = np.random.default_rng(seed)
    mixing = np.sqrt(EIGENVALUES)[:, None] * np.linalg.qr(rng.normal(size=(WIDTH, WIDTH))).Q
    true_means = rng.normal(size=(3, 1, WIDTH))
    training, test = (
        (true_means + rng.normal(size=(3, count, WIDTH))) @ mixing for count in (image_count, 200)
    )
    coarse = quantize_moments(list(map(FeatureStatistics, training)), [range(image_count)] * 3)
    coarse_means, supplied = coarse.means / coarse.scale, training[1:] / coarse.scale
    rows = supplied.reshape(-1, WIDTH)
    discriminant = Discriminant(
        np.vstack([coarse_means[0], supplied.mean(axis=1)]),
        coarse_means,
        rows.T @ rows / len(rows),
        np.array([0, image_count, image_count]),
        mean_errors=coarse.mean_errors,
    )
    shrinkage = discriminant.select_shrinkage()
    logits = test / coarse.scale @ discriminant.solve_weights(shrinkage).T
    predictions = (logits + discriminant.solve_biases(shrinkage)).argmax(axis=2)
    carried, *others = (predictions == np.arange(3)[:, None]).mean(axis=1)
    assert carried > min_sensitivity
    assert min(others) > 0.8


@pytest.mark.parametrize(("shrinkage", "anchors"), [(2.0, [0, 1, 2]), (None, [0, 1])])
def test_carried_rows_keep_previous_differences_and_new_mean_of_anchors(shrinkage, anchors):
    rng = np.random.default_rng(0)
    old, new = (Head(weight=rng.normal(size=(n, 5)), bias=rng.normal(size=n)) for n in (3, 4))
    previous = SimpleNamespace(uncalibrated_head=old, shrinkage=shrinkage)
    adjusted = CarriedClasses(np.array([0, 1]), previous).adjust_head(new)
    features = rng.normal(size=(6, 5))
    before, solved, after = (head.compute_logits(features) for head in (old, new, adjusted))
    expected = before[:, :2] + (solved[:, anchors] - before[:, anchors]).mean(axis=1)[:, None]
    assert after[:, :2] == pytest.approx(expected, abs=1e-5)
    assert after[:, 2:] == pytest.approx(solved[:, 2:])
