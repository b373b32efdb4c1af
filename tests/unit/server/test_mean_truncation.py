"""What a head keeps of its class means."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group
from sklearn.metrics import roc_auc_score

from wardround_server.head import mean_truncation
from wardround_server.head.lda import Discriminant
from wardround_server.head.mean_truncation import count_exact_axes, truncate_means


def fit_discriminant(features, counts, coarse_means):
    means = np.stack([group.mean(axis=0) for group in np.split(features, np.cumsum(counts)[:-1])])
    return Discriminant(means, coarse_means, features.T @ features / len(features), counts)


def test_axis_count_follows_class_count_up_to_width():
    counts = np.array([0, 3, 10, 1000])
    assert list(count_exact_axes(np.linspace(5, 0, 50), counts)) == [0, 4, 15, 50]


def test_axes_with_equal_eigenvalues_are_kept_or_dropped_together():
    eigenvalues = np.array([4, 2, 2, 2, 1e-13, 0, 0, 0])
    assert list(count_exact_axes(eigenvalues, np.array([2, 3, 4, 6]))) == [1, 4, 4, 8]


def test_truncated_axes_differ_from_largest_class_by_multiple_of_quantised_offset():
    means, coarse_means = np.random.default_rng(0).normal(size=(2, 3, 20))
    truncated = truncate_means(means, coarse_means, np.array([1, 1, 2]), np.array([5, 0, 15]))
    offset = (coarse_means[0] - coarse_means[2])[5:, None]
    expected = means[2, 5:] + offset @ np.linalg.lstsq(offset, (means[0] - means[2])[5:])[0]
    assert truncated[0] == pytest.approx([*means[0, :5], *expected])
    assert truncated[2] == pytest.approx(means[2])


def test_truncated_axes_keep_component_along_offset_of_larger_class():
    rng, counts = np.random.default_rng(0), np.array([100, 50, 8])
    offset, residual = np.linalg.qr(rng.normal(size=(60, 2)))[0].T
    means = np.stack([np.zeros(60), offset, 2 * offset + residual])
    truncated = truncate_means(means, np.zeros((3, 60)), counts, np.array([60, 60, 0]))
    assert truncated[2] == pytest.approx(2 * offset)


def test_class_of_few_images_reveals_one_dimension_however_many_classes_compete():
    rng, counts = np.random.default_rng(0), np.array([100] * 30 + [7])
    means, coarse_means = rng.normal(size=(2, 31, 40))
    outputs = []
    for _ in range(5):
        means[-1] = rng.normal(size=40)
        outputs.append(truncate_means(means, coarse_means, counts, np.array([40] * 30 + [0]))[-1])
    assert np.linalg.matrix_rank(np.diff(outputs, axis=0), tol=1e-9) == 1


def test_weights_ignore_quantisation_error_that_classes_share():
    rng, counts = np.random.default_rng(0), np.array([200, 8])
    features, coarse_means = rng.normal(size=(208, 40)), rng.normal(size=(2, 40))
    expected = fit_discriminant(features, counts, coarse_means).solve_weights(1)
    # The origin of the features is a quantised mean too, so it carries the same error.
    shifted = fit_discriminant(features + rng.normal(size=40), counts, coarse_means)
    assert shifted.solve_weights(1) == pytest.approx(expected, abs=1e-8)


@given(st.lists(st.integers(1, 30), min_size=2, max_size=4), st.integers(0, 100))
def test_head_does_not_depend_on_rotation(counts, seed):
    rng, counts = np.random.default_rng(seed), np.array(counts)
    coarse_means = rng.integers(-1, 2, size=(len(counts), 24)).astype(float)
    features = rng.normal(size=(counts.sum(), 24)) + coarse_means.repeat(counts, axis=0)
    rotation = ortho_group.rvs(24, random_state=rng)
    plain = fit_discriminant(features, counts, coarse_means)
    rotated = fit_discriminant(features @ rotation, counts, coarse_means @ rotation)
    assert rotated.solve_weights(1) @ rotation.T == pytest.approx(plain.solve_weights(1), abs=1e-8)
    assert rotated.solve_biases(1) == pytest.approx(plain.solve_biases(1), abs=1e-8)


def test_rare_class_that_differs_only_on_minor_axes_is_separated():
    counts, true_means = np.array([200, 5]), np.zeros((2, 40))
    true_means[1, -4:] = 8
    noise = np.random.default_rng(0).normal(size=(205, 40)) * np.linspace(3, 0.5, 40)
    features = noise + true_means.repeat(counts, axis=0)
    discriminant = fit_discriminant(features, counts, true_means)
    logits = features @ discriminant.solve_weights(1).T + discriminant.solve_biases(1)
    assert list(logits.argmax(axis=1)) == [0] * 200 + [1] * 5


@pytest.mark.parametrize("shrinkage", [1, 1000])
def test_truncation_hides_members_from_weights_where_shrinkage_does_not(monkeypatch, shrinkage):
    """The attacker knows the population, so its figure is far above that of a real attack."""
    counts, deviations = np.array([40, 600]), np.arange(1, 501) ** -0.5 * 8
    features, non_members = np.random.default_rng(0).normal(size=(2, 640, 500)) * deviations

    def compute_attack_auc():
        weights = fit_discriminant(features, counts, np.zeros((2, 500))).solve_weights(shrinkage)
        direction = (weights[0] - weights[1]) * (deviations**2 + shrinkage) / deviations**2
        scores = np.vstack([features[:40], non_members]) @ direction
        return roc_auc_score(np.arange(len(scores)) < 40, scores)

    truncated_auc = compute_attack_auc()
    monkeypatch.setattr(mean_truncation, "AXES_PER_IMAGE", 1000)
    assert compute_attack_auc() > 0.97
    assert truncated_auc < 0.85
