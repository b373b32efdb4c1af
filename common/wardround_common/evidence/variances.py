"""Variances of metrics, clustered by patient, as sums that each site computes for its patients.

To first order, a metric's error is a sum of one influence value for each case. Patients are
independent, so its variance is the sum over patients of their squared totals (the sandwich
estimator). An influence value depends on the pooled counts, which are called the reference here.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from wardround_common import metrics
from wardround_common.arrays import Floats, Integers
from wardround_common.evidence.predictions import Counts, Mask, Predictions

Variances = dict[str, Floats]
"""By metric: one value, or one for each class or each cutoff."""

OVERALL_METRICS = ("accuracy", "balanced_accuracy", "auroc", "calibration_error", "kappa")
CLASS_RATES = ("sensitivity", "specificity", "precision", "f1")
THRESHOLD_RATES = ("sensitivity", "specificity", "precision", "npv")


def get_variance_shapes(class_count: int, cutoff_count: int) -> dict[str, tuple[int, ...]]:
    return {
        **dict.fromkeys(OVERALL_METRICS, (1,)),
        **dict.fromkeys((*CLASS_RATES, "class_auroc"), (class_count,)),
        **{f"threshold_{name}": (cutoff_count,) for name in THRESHOLD_RATES},
    }


def sum_squared_totals(influences: Floats, patients: Integers) -> float:
    return float(np.square(np.bincount(patients, influences)).sum())


def compute_ratio_influences(
    numerators: ArrayLike, denominators: ArrayLike, numerator: float, denominator: float
) -> Floats:
    """Return each case's influence on `numerator / denominator`, given its terms of both sums."""
    denominator = denominator or np.inf
    residuals = np.asarray(numerators, float) - numerator / denominator * np.asarray(denominators)
    influences: Floats = residuals / denominator
    return influences


def compute_variances(
    predictions: Predictions,
    reference: Counts,
    cutoffs: Mapping[int, int],
    grades: Sequence[int] | None,
) -> Variances:
    """Return the share of `predictions` in the variance of each metric of `reference`.

    Args:
        predictions: All or some of the patients that `reference` counts.
        reference: The counts from which the metrics are computed.
        cutoffs: The lowest positive score bin, by class index.
        grades: The grade of each class, if they are ordered.
    """
    shapes = get_variance_shapes(predictions.class_count, len(cutoffs))
    variances: Variances = {name: np.zeros(shape) for name, shape in shapes.items()}
    confusion, patients = reference.confusion, predictions.patients
    overall: Variances = {name: np.zeros(len(patients)) for name in OVERALL_METRICS}
    present_count = max(1, int(confusion.any(axis=1).sum()))
    for index in range(predictions.class_count):
        is_positive = predictions.labels == index
        table = metrics.reduce_to_binary(confusion, index)
        influences = _compute_rate_influences(is_positive, predictions.predicted == index, table)
        influences["class_auroc"] = _compute_auroc_influences(
            is_positive, predictions.score_bins[:, index], reference.histograms[index]
        )
        for name in (*CLASS_RATES, "class_auroc"):
            variances[name][index] = sum_squared_totals(influences[name], patients)
        overall["balanced_accuracy"] += influences["sensitivity"] / present_count
        overall["auroc"] += influences["class_auroc"] / present_count
    for position, (index, cutoff_bin) in enumerate(cutoffs.items()):
        influences = _compute_rate_influences(
            predictions.labels == index,
            predictions.score_bins[:, index] >= cutoff_bin,
            reference.count_at_cutoff(index, cutoff_bin),
        )
        for name in THRESHOLD_RATES:
            variances[f"threshold_{name}"][position] = sum_squared_totals(
                influences[name], patients
            )
    overall["accuracy"] = compute_ratio_influences(
        predictions.is_correct, 1, confusion.trace(), confusion.sum()
    )
    overall["calibration_error"] = _compute_calibration_influences(predictions, reference)
    if grades:
        overall["kappa"] = _compute_kappa_influences(predictions, confusion, grades)
    for name, values in overall.items():
        variances[name][0] = sum_squared_totals(values, patients)
    return variances


def _compute_rate_influences(is_positive: Mask, is_flagged: Mask, table: Integers) -> Variances:
    """`table` is the reference's 2 x 2 confusion matrix."""
    actual, flagged = is_positive.astype(float), is_flagged.astype(float)
    (true_negatives, _), (_, true_positives) = table
    (negatives, positives), (unflagged_count, flagged_count) = table.sum(axis=1), table.sum(axis=0)
    hits, rejections = actual * flagged, (1 - actual) * (1 - flagged)
    ratios = {
        "sensitivity": (hits, actual, true_positives, positives),
        "specificity": (rejections, 1 - actual, true_negatives, negatives),
        "precision": (hits, flagged, true_positives, flagged_count),
        "npv": (rejections, 1 - flagged, true_negatives, unflagged_count),
        "f1": (2 * hits, actual + flagged, 2 * true_positives, positives + flagged_count),
    }
    return {name: compute_ratio_influences(*terms) for name, terms in ratios.items()}


def _compute_auroc_influences(is_positive: Mask, bins: Integers, histogram: Integers) -> Floats:
    """DeLong's placement values, centred."""
    if (auroc := metrics.compute_auroc(histogram)) is None:
        return np.zeros(len(bins))
    totals = histogram.sum(axis=1)
    negatives_below, positives_below = (histogram.cumsum(axis=1) - histogram / 2) / totals[:, None]
    influences: Floats = np.where(
        is_positive,
        (negatives_below[bins] - auroc) / totals[1],
        (1 - positives_below[bins] - auroc) / totals[0],
    )
    return influences


def _compute_calibration_influences(predictions: Predictions, reference: Counts) -> Floats:
    _, correct_counts, confidence_sums = metrics.group_confidence(reference.confidence)
    gaps = correct_counts - confidence_sums
    bins = metrics.compute_confidence_bins(predictions.logits)
    signs = np.sign(gaps)[bins * len(gaps) // metrics.CONFIDENCE_BINS]
    terms = signs * (predictions.is_correct - metrics.CONFIDENCE_CENTRES[bins])
    return compute_ratio_influences(terms, 1, np.abs(gaps).sum(), reference.confidence.sum())


def _compute_kappa_influences(
    predictions: Predictions, confusion: Integers, grades: Sequence[int]
) -> Floats:
    weights, shares = metrics.compute_kappa_weights(grades), confusion / max(1, confusion.sum())
    by_label, by_prediction = weights @ shares.sum(axis=0), shares.sum(axis=1) @ weights
    observed, expected = (weights * shares).sum(), shares.sum(axis=1) @ by_label
    labels, predicted = predictions.labels, predictions.predicted
    # Kappa is 1 - observed / expected, and a case moves both marginals of `expected`.
    expected_terms = by_label[labels] + by_prediction[predicted] - expected
    influences = compute_ratio_influences(
        weights[labels, predicted], expected_terms, observed, expected
    )
    return -influences / max(1, int(confusion.sum()))
