import numpy as np
import pytest
import scipy

from wardround_common.models.head import Head
from wardround_common.protocol.differential_privacy import MARGIN_EDGES, FeatureScaler, NoisyMoments
from wardround_server.differential_privacy import noisy_lda, reference_images

WIDTH = 40


def make_moments(means, **fields):
    counts = np.full(len(means), 100.0)
    defaults = {
        "counts": counts,
        "sums": 100 * means,
        "sum_variances": np.zeros(len(means)),
        "squared_radii": counts.sum() * WIDTH,
        "scatter": None,
        "scatter_count": counts.sum(),
        "scatter_variance": 0,
    }
    return NoisyMoments(**defaults | fields)


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def test_solve_head_noiseless_scatter_equals_regularized_lda(generator):
    means, residuals = generator.normal(size=(3, WIDTH)), generator.normal(size=(300, WIDTH))
    head = noisy_lda.solve_head(make_moments(means, scatter=residuals.T @ residuals))
    covariance = residuals.T @ residuals / 300 + np.eye(WIDTH)
    log_densities = [
        scipy.stats.multivariate_normal(m, covariance).logpdf(residuals) for m in means
    ]
    expected = scipy.special.softmax(np.transpose(log_densities), axis=1)
    assert scipy.special.softmax(head.compute_logits(residuals), axis=1) == pytest.approx(expected)


def test_solve_head_pure_noise_scatter_stays_near_nearest_mean(generator):
    means, noise = generator.normal(size=(2, WIDTH)), generator.normal(0, 100, (WIDTH, WIDTH))
    moments = make_moments(means, scatter=(noise + noise.T) / 2, scatter_variance=100**2 / 2)
    weight, expected = noisy_lda.solve_head(moments).weight, means - means.mean(axis=0)
    assert np.linalg.norm(weight - expected) < 0.15 * np.linalg.norm(expected)


def test_solve_head_one_noisy_mean_keeps_boundary_unbiased(generator):
    means, gaps = np.eye(WIDTH)[:2], []
    for _ in range(200):
        noisy_means = means + generator.normal(size=(2, WIDTH)) * [[0], [0.2]]
        head = noisy_lda.solve_head(make_moments(noisy_means, sum_variances=np.array([0, 400])))
        gaps.append(np.diff(head.compute_logits(means.mean(axis=0)[None])))
    assert abs(np.mean(gaps)) < 0.1  # -0.8 without the correction.


def test_select_temperature_logistic_margins_recovers_temperature():
    confidence = scipy.special.expit(np.append(MARGIN_EDGES, 4096) / np.sqrt(2) / 16)
    assert noisy_lda.select_temperature(100 * np.stack([1 - confidence, confidence])) == 16


def test_fold_into_any_head_gives_same_logits_on_raw_features(generator):
    scaler = FeatureScaler(
        centre=generator.normal(size=WIDTH),
        scale=generator.uniform(1, 2, WIDTH),
        directions=generator.normal(size=(3, WIDTH)),
    )
    head = Head(weight=generator.normal(size=(2, WIDTH)), bias=generator.normal(size=2))
    features = generator.normal(size=(5, WIDTH))
    expected = head.compute_logits(scaler.transform_features(features))
    assert scaler.fold_into(head).compute_logits(features) == pytest.approx(expected)


def test_generate_image_same_seed_gives_same_varied_pixels():
    first, second = (reference_images.generate_image(32, np.random.default_rng(1)) for _ in "ab")
    assert (first.shape, first.dtype) == ((32, 32, 3), np.uint8)
    assert (first == second).all()
    assert first.std() > 5
