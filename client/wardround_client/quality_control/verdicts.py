"""The statistical tests of a contribution. docs/quality-control.md has their measured margins."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations

import numpy as np
import scipy

from wardround_client.quality_control.paired_difference import (
    PairedResults,
    compute_paired_difference,
)
from wardround_common.arrays import Floats

_MAX_SWAPPED_AUC = 0.4
_SWAP_SIGNIFICANCE = 0.005
_TOLERATED_BALANCED_ACCURACY_LOSS = 0.1
_TOLERATED_SENSITIVITY_LOSS = 0.25

Patients = Mapping[int, Sequence[str]]
"""The patient of each image, by class index."""
Logits = Mapping[int, Floats]
"""(images, classes), by class index."""


def find_swapped_pairs(logits: Logits, patients: Patients) -> list[tuple[int, int]]:
    """Return the pairs of classes whose patients the model ranks in the reverse of their labels.

    Ranks ignore the offset that another scanner or population adds to a logit, which accuracy
    does not: a model that transfers badly has an AUC near 0.5, and swapped labels one near 0.
    """
    means = {index: _average_by_patient(logits[index], patients[index]) for index in patients}
    pairs, reversed_pairs = list(combinations(sorted(means), 2)), []
    for first, second in pairs:
        margins = [means[index][:, first] - means[index][:, second] for index in (first, second)]
        test = scipy.stats.mannwhitneyu(*margins, alternative="less")
        auc = test.statistic / (len(margins[0]) * len(margins[1]))
        if auc < _MAX_SWAPPED_AUC and test.pvalue < _SWAP_SIGNIFICANCE / len(pairs):
            reversed_pairs.append((auc, (first, second)))
    # A swap can also reverse the rank against a third class, so a class keeps only its worst pair.
    swapped_pairs: list[tuple[int, int]] = []
    for _, pair in sorted(reversed_pairs):
        if all(set(pair).isdisjoint(other) for other in swapped_pairs):
            swapped_pairs.append(pair)
    return sorted(swapped_pairs)


def find_harmed_classes(
    previous: Logits, current: Logits, patients: Patients, shared_classes: Collection[int]
) -> list[int]:
    """Return the classes that the current model harms beyond noise and beyond a tolerance.

    Any new class takes some predictions from the previous ones, so balanced accuracy is compared
    among the previous classes alone. A new class counts only if it takes much of one of
    `shared_classes`, as when the two are swapped at the site that supplies both.
    """
    restricted, harmed = {}, set()
    for index, class_patients in patients.items():
        was_correct = previous[index].argmax(axis=1) == index
        is_correct = current[index][:, : previous[index].shape[1]].argmax(axis=1) == index
        restricted[index] = PairedResults(class_patients, was_correct, is_correct)
        unrestricted = restricted[index]._replace(second=current[index].argmax(axis=1) == index)
        loss = compute_paired_difference([unrestricted])
        if index in shared_classes and loss.lower > _TOLERATED_SENSITIVITY_LOSS:
            harmed.add(index)
    if restricted:
        loss = compute_paired_difference(list(restricted.values()))
        if loss.lower > _TOLERATED_BALANCED_ACCURACY_LOSS:
            harmed |= {
                index
                for index, (_, was_correct, is_correct) in restricted.items()
                if was_correct.mean() - is_correct.mean() > _TOLERATED_BALANCED_ACCURACY_LOSS
            }
    return sorted(harmed)


def _average_by_patient(logits: Floats, patients: Sequence[str]) -> Floats:
    _, rows, counts = np.unique(patients, return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), logits.shape[1]))
    np.add.at(sums, rows, logits)
    means: Floats = sums / counts[:, None]
    return means
