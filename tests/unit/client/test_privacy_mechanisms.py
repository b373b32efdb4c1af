import numpy as np
import pytest
import scipy

from wardround_client.differential_privacy import evaluation, gaussian, moments
from wardround_common.protocol.differential_privacy import FeatureScaler

WIDTH = 8
SCALER = FeatureScaler(
    centre=np.zeros(WIDTH), scale=np.ones(WIDTH), directions=np.zeros((0, WIDTH))
)
NEGLIGIBLE_NOISE_COST = 1e12


def make_cohort(patient_count, outlier=None):
    """Return two classes. A patient with the value `outlier` has 5 images in each."""
    generator = np.random.default_rng(0)
    groups = [generator.normal(mean, 1, (patient_count, WIDTH)) for mean in (1, 2)]
    patients = [[f"{label}-{row}" for row in range(patient_count)] for label in range(2)]
    if outlier is not None:
        groups = [np.vstack([group, np.full((5, WIDTH), outlier)]) for group in groups]
        patients = [names + ["outlier"] * 5 for names in patients]
    return moments.WeightedFeatures(groups, gaussian.compute_patient_weights(patients), SCALER)


def record_calls(monkeypatch, outputs=None):
    """Record each call of add_noise. With `outputs`, return those in place of new noise."""
    calls, add_noise = [], gaussian.add_noise

    def record_call(values, sensitivity, cost):
        output = outputs[len(calls)] if outputs else add_noise(values, sensitivity, cost)
        calls.append((values, sensitivity, cost, output))
        return output

    monkeypatch.setattr(gaussian, "add_noise", record_call)
    return calls


def check_neighbours(monkeypatch, release, data, neighbour, cost):
    """Check each step's declared sensitivity given equal earlier outputs, and the total cost."""
    calls = record_calls(monkeypatch)
    first = release(data)
    neighbour_calls = record_calls(monkeypatch, [call[3] for call in calls])
    second = release(neighbour)
    assert sum(call[2] for call in calls) == pytest.approx(cost)
    for (values, *declared, _), (other, *other_declared, _) in zip(
        calls, neighbour_calls, strict=True
    ):
        assert declared == other_declared
        assert np.linalg.norm(values - other) <= declared[0] * (1 + 1e-9)
    # The data reaches the result only through the noisy outputs.
    np.testing.assert_equal(first, second)


def test_add_noise_many_values_follow_the_calibrated_gaussian():
    noisy = gaussian.add_noise(np.full(100_000, 5.0), sensitivity=3, cost=4)
    assert scipy.stats.kstest(noisy, scipy.stats.norm(5, 1.5).cdf).statistic < 0.012


def test_add_noise_repeated_call_draws_new_noise():
    assert (gaussian.add_noise(np.zeros(9), 1, 1) != gaussian.add_noise(np.zeros(9), 1, 1)).any()


def test_add_noise_any_input_lies_on_one_grid():
    steps = gaussian.add_noise(np.full(20_000, -np.pi / 1e5), 1, 1) * 1024
    assert (steps == steps.round()).all()
    assert not np.signbit(steps[steps == 0]).any()


def test_compute_patient_weights_patient_in_two_classes_sums_to_one():
    first, second = gaussian.compute_patient_weights([["a", "a", "b"], ["a", "a"]])
    assert (first.tolist(), second.tolist()) == ([0.25, 0.25, 1], [0.25, 0.25])


@pytest.mark.parametrize("patient_count", [0, 5, 500])
@pytest.mark.parametrize("outlier", [0, -40, 1e300, np.inf, np.nan])
def test_release_moments_added_patient_stays_within_sensitivity(
    monkeypatch, patient_count, outlier
):
    check_neighbours(
        monkeypatch,
        lambda data: moments.release_moments(data, 2).encode(),
        make_cohort(patient_count),
        make_cohort(patient_count, outlier),
        cost=2,
    )


@pytest.mark.parametrize("release", [evaluation.release_confusion, evaluation.release_margins])
@pytest.mark.parametrize("prediction", [0, 1, 2])
def test_evaluation_release_added_patient_stays_within_sensitivity(
    monkeypatch, release, prediction
):
    def release_with(image_count):
        logits = [np.eye(3)[[0, 1] + [prediction] * image_count], np.zeros((0, 3))]
        weights = gaussian.compute_patient_weights([["a", "b"] + ["c"] * image_count, []])
        return release(logits, weights, [0, 2], 2)

    check_neighbours(monkeypatch, release_with, 0, 7, cost=2)


def test_release_moments_large_cohort_estimates_means_and_scatter():
    released = moments.release_moments(make_cohort(5000), 2)
    assert released.counts == pytest.approx([5000, 5000], rel=0.01)
    assert released.sums / 5000 == pytest.approx(np.repeat([[1], [2]], WIDTH, axis=1), abs=0.15)
    variances = np.linalg.eigvalsh(released.scatter / released.scatter_count)
    assert variances.max() < 1.3 * variances.min()


def test_release_moments_small_cohort_omits_scatter():
    cohort = make_cohort(0)
    wide = FeatureScaler(centre=np.zeros(999), scale=np.ones(999), directions=np.zeros((0, 999)))
    data = moments.WeightedFeatures([np.zeros((0, 999))] * 2, cohort.weights, wide)
    assert moments.release_moments(data, 2).scatter is None


def test_release_confusion_negligible_noise_equals_exact_counts():
    logits = [np.eye(3)[[1, 1, 1, 0, 2, 2]]]
    confusion = evaluation.release_confusion(logits, [np.ones(6)], [1], NEGLIGIBLE_NOISE_COST)
    assert confusion.tolist() == [[1, 3, 2]]


def test_release_confusion_many_classes_keeps_accuracy_unbiased():
    logits = [np.eye(50)[[0] * 45 + [1] * 5]] * 400
    confusion = evaluation.release_confusion(logits, [np.ones(50)] * 400, [0] * 400, 1)
    assert confusion.min() >= 0
    assert confusion[:, 0].sum() / confusion.sum() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(
    ("values", "total", "expected"),
    [([5.2, -3, 1.1], 4, [4, 0, 0]), ([-1, -1], 4, [2, 2]), ([3, 1], 0, [0, 0]), ([], 2, [])],
)
def test_project_to_counts_noisy_values_sum_to_total(values, total, expected):
    assert evaluation.project_to_counts(np.array(values, float), total).tolist() == expected
