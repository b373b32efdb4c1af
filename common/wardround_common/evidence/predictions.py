"""A model's outputs on labelled cases, and the additive counts that summarise them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wardround_common import metrics
from wardround_common.arrays import Floats, Integers
from wardround_common.records import Array, Record

Mask = NDArray[np.bool_]


class Counts(Record):
    """Field names are stored data."""

    confusion: Array
    """(true classes, predicted classes)"""
    histograms: Array
    """(classes, negative/positive, score bins)"""
    confidence: Array
    """(incorrect/correct, confidence bins)"""

    @staticmethod
    def get_shapes(class_count: int) -> dict[str, tuple[int, ...]]:
        return {
            "confusion": (class_count, class_count),
            "histograms": (class_count, 2, metrics.SCORE_BINS),
            "confidence": (2, metrics.CONFIDENCE_BINS),
        }

    @classmethod
    def create_empty(cls, class_count: int) -> Self:
        shapes = cls.get_shapes(class_count)
        return cls(**{name: np.zeros(shape, np.int64) for name, shape in shapes.items()})

    def count_at_cutoff(self, class_index: int, cutoff_bin: int) -> Integers:
        """Return the 2 x 2 confusion matrix of calling the bins from `cutoff_bin` up positive."""
        below, above = np.split(self.histograms[class_index], [cutoff_bin], axis=1)
        return np.stack([below.sum(axis=1), above.sum(axis=1)], axis=1)


@dataclass(frozen=True)
class Predictions:
    logits: Floats
    """(cases, classes)"""
    labels: Integers
    patients: Integers
    """A non-negative number for each case, equal for the cases of one patient."""

    @classmethod
    def create(cls, logits: Floats, labels: ArrayLike, patient_ids: Sequence[str]) -> Self:
        _, patients = np.unique(np.array(patient_ids, str), return_inverse=True)
        return cls(logits, np.asarray(labels, np.int64), patients)

    @property
    def class_count(self) -> int:
        return int(self.logits.shape[1])

    @cached_property
    def predicted(self) -> Integers:
        predicted: Integers = self.logits.argmax(axis=1)
        return predicted

    @cached_property
    def is_correct(self) -> Mask:
        is_correct: Mask = self.predicted == self.labels
        return is_correct

    @cached_property
    def score_bins(self) -> Integers:
        return metrics.compute_score_bins(self.logits)

    def select(self, mask: Mask) -> "Predictions":
        return Predictions(self.logits[mask], self.labels[mask], self.patients[mask])

    def count_patients(self, mask: Mask) -> int:
        return len(np.unique(self.patients[mask]))

    def count_repeat_patients(self) -> Integers:
        """Count, for each class, the patients who have several images of it."""
        keys, sizes = np.unique(self.patients * self.class_count + self.labels, return_counts=True)
        return np.bincount(keys[sizes > 1] % self.class_count, minlength=self.class_count)

    def combine_patients(self, class_indices: Collection[int]) -> "Predictions":
        """Merge each patient's cases of one class, for the classes in `class_indices`."""
        keys = np.where(
            np.isin(self.labels, list(class_indices)),
            self.patients * self.class_count + self.labels,
            -1 - np.arange(len(self.labels)),
        )
        _, first, groups = np.unique(keys, return_index=True, return_inverse=True)
        logits = metrics.combine_logits(self.logits, groups)
        return Predictions(logits, self.labels[first], self.patients[first])

    def count(self) -> Counts:
        counts = Counts.create_empty(self.class_count)
        for label in np.unique(self.labels).tolist():
            logits = self.logits[self.labels == label]
            counts.confusion[label] = metrics.count_predictions(logits)
            counts.histograms[...] += metrics.compute_score_histograms(logits, label)
            counts.confidence[...] += metrics.compute_confidence_histogram(logits, label)
        return counts
