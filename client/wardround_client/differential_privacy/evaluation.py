"""Differentially private counts of a head's results on validation and test images."""

import math
from collections.abc import Sequence

import numpy as np

from wardround_client.differential_privacy import gaussian
from wardround_common.arrays import Floats, Integers
from wardround_common.protocol.differential_privacy import MARGIN_BINS, MARGIN_EDGES

# An error adds to its row's error total and to its own cell, with squares that sum to 1. Accuracy
# then has the noise of two counts, whatever the number of classes.
_ERROR_TOTAL_WEIGHT = math.sqrt(0.75)
_ERROR_CELL_WEIGHT = math.sqrt(0.25)


def release_confusion(
    logits: Sequence[Floats], weights: Sequence[Floats], labels: Sequence[int], cost: float
) -> Integers:
    """Release (cohort, classes) confusion counts in patients, as non-negative integers."""
    rows = []
    for class_logits, class_weights, label in zip(logits, weights, labels, strict=True):
        cells = np.bincount(class_logits.argmax(axis=1), class_weights, class_logits.shape[1])
        errors = np.delete(cells, label)
        rows.append(
            [cells[label], _ERROR_TOTAL_WEIGHT * errors.sum(), *_ERROR_CELL_WEIGHT * errors]
        )
    confusion = []
    for row, label in zip(gaussian.add_noise(np.array(rows), 1, cost), labels, strict=True):
        error_count = max(0, round(row[1] / _ERROR_TOTAL_WEIGHT))
        error_counts = project_to_counts(row[2:] / _ERROR_CELL_WEIGHT, error_count)
        confusion.append(np.insert(error_counts, label, max(0, round(row[0]))))
    return np.array(confusion, np.int64)


def release_margins(
    logits: Sequence[Floats], weights: Sequence[Floats], labels: Sequence[int], cost: float
) -> Floats:
    """Release an (incorrect/correct, MARGIN_BINS) histogram of the gap between the top 2 logits."""
    histogram = np.zeros((2, MARGIN_BINS))
    for class_logits, class_weights, label in zip(logits, weights, labels, strict=True):
        margins = np.ptp(np.sort(class_logits, axis=1)[:, -2:], axis=1)
        is_correct = (class_logits.argmax(axis=1) == label).astype(int)
        np.add.at(histogram, (is_correct, np.searchsorted(MARGIN_EDGES, margins)), class_weights)
    return gaussian.add_noise(histogram, 1, cost)


def project_to_counts(values: Floats, total: int) -> Integers:
    """Return non-negative integers near `values` that sum to `total`."""
    if not (total and len(values)):
        return np.zeros(len(values), np.int64)
    # The Euclidean projection on the simplex subtracts one threshold from every value.
    thresholds = (np.sort(values)[::-1].cumsum() - total) / np.arange(1, len(values) + 1)
    projected = (values - thresholds.max()).clip(min=0)
    counts: Integers = np.diff(projected.cumsum().round().astype(np.int64), prepend=0)
    return counts
