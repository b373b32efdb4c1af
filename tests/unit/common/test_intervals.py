"""Coverage of the confidence intervals, in a seeded simulation of patients with several images."""

import numpy as np
import pytest

from wardround_common import metrics
from wardround_common.evidence.intervals import Proportion, is_significantly_lower
from wardround_common.evidence.predictions import Predictions
from wardround_common.evidence.variances import compute_variances
from wardround_server.reporting.results_pools import Estimator

GRADES, STUDY_COUNT = (0, 1, 2), 500


def simulate_study(rng, patient_count):
    """A patient's one to six images share most of their noise. The model is overconfident."""
    patients = np.repeat(np.arange(patient_count), rng.integers(1, 7, patient_count))
    labels = rng.choice(3, patient_count, p=[0.5, 0.3, 0.2])[patients]
    noise = rng.normal(size=(patient_count, 3))[patients] + rng.normal(0, 0.4, (len(labels), 3))
    return Predictions(4 * (1.4 * np.eye(3)[labels] + noise), labels, patients)


@pytest.fixture(scope="module")
def coverage():
    rng = np.random.default_rng(0)
    population = Estimator(simulate_study(rng, 60_000).count(), GRADES, grades=GRADES)
    truth = population.compute_overall_values()
    truth |= {f"class {name}": value for name, value in population.compute_class_values(1).items()}
    truth["unclustered accuracy"] = truth["accuracy"]
    hits = dict.fromkeys(truth, 0)
    for _ in range(STUDY_COUNT):
        study = simulate_study(rng, 200)
        counts = study.count()
        variances = compute_variances(study, counts, {}, GRADES)
        estimator = Estimator(counts, GRADES, variances, 200 / len(study.labels), GRADES)
        values = estimator.compute_overall_values()
        intervals = estimator.compute_overall_intervals(values)
        per_class = estimator.compute_class_intervals(1, estimator.compute_class_values(1))
        intervals |= {f"class {name}": interval for name, interval in per_class.items()}
        intervals["unclustered accuracy"] = metrics.compute_wilson_interval(
            values["accuracy"], len(study.labels)
        )
        for name, (low, high) in intervals.items():
            hits[name] += low <= truth[name] <= high
    return {name: count / STUDY_COUNT for name, count in hits.items()}


@pytest.mark.parametrize(
    "name",
    [
        *("accuracy", "balanced_accuracy", "auroc", "quadratic_weighted_kappa"),
        "calibration_error",
        *(f"class {name}" for name in ("sensitivity", "specificity", "precision", "f1", "auroc")),
    ],
)
def test_interval_covers_true_value_in_92_to_98_percent_of_studies(coverage, name):
    assert 0.92 <= coverage[name] <= 0.98


def test_interval_that_ignores_patients_undercovers(coverage):
    assert coverage["unclustered accuracy"] < 0.85


def test_interval_without_errors_counts_patients():
    interval = Proportion.from_variance(1, 0, 20).compute_interval()
    assert interval == pytest.approx(metrics.compute_wilson_interval(1, 20))


@pytest.mark.parametrize(("count", "expected"), [(30, False), (1000, True)])
def test_difference_of_five_points_is_significant_only_in_large_samples(count, expected):
    assert is_significantly_lower(Proportion(0.91, count), Proportion(0.96, count)) is expected
