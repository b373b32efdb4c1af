"""The statistics behind the contribution check and the local baseline."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from wardround_client.quality_control.local_baseline import fit_local_head
from wardround_client.quality_control.paired_difference import (
    PairedResults,
    compute_paired_difference,
)
from wardround_client.quality_control.verdicts import find_harmed_classes, find_swapped_pairs


def make_logits(predicted_classes, class_count, count=40, seed=0):
    """Return logits and patients by class, where class i looks like `predicted_classes[i]`."""
    rng = np.random.default_rng(seed)
    logits = {
        index: 5 * np.eye(class_count)[predicted] + rng.normal(size=(count, class_count))
        for index, predicted in enumerate(predicted_classes)
    }
    return logits, {index: [f"{index}-{row}" for row in range(count)] for index in logits}


def test_find_swapped_pairs_names_only_swapped_pair():
    assert find_swapped_pairs(*make_logits([0, 3, 2, 1], 4)) == [(1, 3)]


def test_find_swapped_pairs_omits_third_class_that_swap_partly_reverses():
    logits, patients = make_logits([1, 0, 2], 3)
    logits[0][:, 2] += 6.5
    assert find_swapped_pairs(logits, patients) == [(0, 1)]


def test_find_swapped_pairs_ignores_offset_that_misclassifies_every_image():
    logits, patients = make_logits([0, 1], 3)
    shifted = {index: values + np.array([0, 20, 40]) for index, values in logits.items()}
    assert find_swapped_pairs(shifted, patients) == []


def test_find_swapped_pairs_counts_patients_not_images():
    logits, _ = make_logits([1, 0], 2)
    assert find_swapped_pairs(logits, {0: list("pq") * 20, 1: list("rs") * 20}) == []


def test_find_swapped_pairs_with_uninformative_model_rarely_finds_one():
    rng, patients = np.random.default_rng(0), dict.fromkeys(range(2), tuple("abcdefghij"))
    trials = [dict(enumerate(rng.normal(size=(2, 10, 2)))) for _ in range(200)]
    assert sum(bool(find_swapped_pairs(logits, patients)) for logits in trials) <= 2


@pytest.mark.parametrize(
    ("predicted", "shared", "expected"),
    [
        ([0, 1], [0, 1], []),
        ([1, 1], [], [0]),
        ([2, 1], [0], [0]),
        ([2, 1], [], []),
    ],
    ids=["unchanged", "lost to old class", "shared and lost to new class", "lost to new class"],
)
def test_find_harmed_classes_separates_harm_from_new_classes(predicted, shared, expected):
    previous, patients = make_logits([0, 1], 2)
    current, _ = make_logits(predicted, 3, seed=1)
    if predicted[0] == 2:  # Among the previous classes, class 0 still ranks first.
        current[0] += np.array([5, 0, 5])
    assert find_harmed_classes(previous, current, patients, shared) == expected


def test_find_harmed_classes_with_loss_within_noise_finds_none():
    previous, patients = make_logits([0, 1], 2, count=6)
    current = {0: np.concatenate([previous[0][:3], previous[1][:3]]), 1: previous[1]}
    assert find_harmed_classes(previous, current, patients, [0, 1]) == []


@pytest.mark.parametrize("images_per_patient", [1, 5])
def test_paired_interval_covers_true_difference_95_percent_of_the_time(images_per_patient):
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        classes = []
        for index, patient_count in enumerate((60, 25)):
            rows = np.repeat(np.arange(patient_count), images_per_patient)
            # A patient's images share most of their difficulty, which is uniform on (0, 1).
            is_shared = rng.random((2, len(rows))) < 0.9
            own = rng.random((2, len(rows)))
            first, second = np.where(is_shared, rng.random((2, patient_count))[:, rows], own)
            patients = [f"{index}-{row}" for row in rows]
            classes.append(PairedResults(patients, first < 0.8, second < 0.7))
        _, lower, upper = compute_paired_difference(classes)
        covered.append(lower <= 0.1 <= upper)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_paired_interval_with_agreeing_models_has_nonzero_width():
    correct = np.ones(4, np.bool_)
    estimate, lower, upper = compute_paired_difference([PairedResults("abcd", correct, correct)])
    assert lower < -0.3 < estimate == 0 < 0.3 < upper


def test_fit_local_head_agrees_with_scikit_learn_lda():
    rng = np.random.default_rng(0)
    mixing, means = rng.normal(size=(6, 6)) + 3 * np.eye(6), rng.normal(size=(3, 6)) * 2
    training, validation, test = (
        [mean + rng.normal(size=(count, 6)) @ mixing for mean in means] for count in (300, 200, 200)
    )
    reference = LinearDiscriminantAnalysis().fit(np.vstack(training), np.repeat(range(3), 300))
    predictions = fit_local_head(training, validation).compute_logits(np.vstack(test)).argmax(1)
    assert np.mean(predictions == reference.predict(np.vstack(test))) > 0.97
