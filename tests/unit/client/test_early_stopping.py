"""Early stopping: the probe, the stopping rule and exact resumption."""

import numpy as np
import pytest
import torch

from support.lessons import CancellingReporter, make_second_task
from wardround_client.learning import early_stopping
from wardround_client.learning.early_stopping import EarlyStopping
from wardround_client.learning.linear_probe import ProbeScores, Sample, fit_probe
from wardround_client.learning.training import train_student
from wardround_client.progress import JobCancelledError, ProgressReporter


def test_probe_error_equals_least_squares_on_rebalanced_rows():
    rng, labels = np.random.default_rng(0), np.array([2] * 6 + [5] * 3)
    features, held_out = (rng.normal(size=(9, 4)) + labels[:, None] for _ in range(2))
    rows = [*range(9), 6, 7, 8]  # Repeating the rare class balances the two.
    mean, scale = features[rows].mean(axis=0), features[rows].std(axis=0)
    targets = (labels[rows, None] == [2, 5]) - 0.5
    design = np.vstack([(features[rows] - mean) / scale, np.sqrt(12) * np.eye(4)])
    coefficients = np.linalg.lstsq(design, np.vstack([targets, np.zeros((4, 2))]))[0]
    expected = (((held_out[rows] - mean) / scale @ coefficients - targets) ** 2).sum(axis=1).mean()
    features, held_out = torch.tensor(features).float(), torch.tensor(held_out).float()
    actual = fit_probe(*(Sample(x, torch.tensor(labels)) for x in (features, held_out)))
    assert actual.error == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("memorised_shift", "low", "high"), [(0, 0.4, 0.6), (1, 0.9, 1)])
def test_probe_membership_auc_rises_only_with_encoder_that_memorised(memorised_shift, low, high):
    """With more features than images, the probe's own fit would give an AUC near 1."""
    torch.manual_seed(0)
    labels, (training, validation) = torch.arange(300) % 3, torch.randn(2, 300, 600)
    signal = torch.eye(3)[labels].repeat(1, 20)
    training[:, :60] += (0.5 + memorised_shift) * signal
    validation[:, :60] += 0.5 * signal
    scores = fit_probe(Sample(training, labels), Sample(validation, labels))
    assert low < scores.membership_auc <= high


def start_training(checkpoint, reporter, max_epochs, *, limits_leakage=True):
    learner, data, request, _ = make_second_task("finetune")
    request = request.model_copy(update={"epochs": max_epochs, "early_stopping": True})
    stopping = EarlyStopping(learner, data, data, max_epochs, limits_leakage=limits_leakage)
    return (
        learner,
        stopping,
        lambda: train_student(learner, data, request, checkpoint, reporter, stopping),
    )


def train_with_scores(directory, monkeypatch, errors, aucs, **options):
    """Return the kept epoch's number and each epoch's rate factor. The teacher's AUC is 0.6."""
    students, factors = [], []

    def return_next_scores(encoder, **_):
        if encoder is learner.lesson.teacher:
            return ProbeScores(1, 0.6)
        students.append(encoder.dump())
        factors.append(stopping.compute_rate_factor())
        return ProbeScores(errors[len(students) - 1], aucs[len(students) - 1])

    monkeypatch.setattr(early_stopping, "score_encoder", return_next_scores)
    learner, stopping, train = start_training(
        directory / "job", ProgressReporter(), len(errors), **options
    )
    train()
    return students.index(learner.student.dump()) + 1, factors


def test_training_stops_after_five_stale_epochs_and_restores_best_one(tmp_path, monkeypatch):
    errors = [0.9, 0.95, 0.5, 0.499, 0.6, 0.7, 0.6, 0.5, 0.1]
    kept_epoch, factors = train_with_scores(tmp_path, monkeypatch, errors, [0.6] * 9)
    assert (kept_epoch, factors) == (3, pytest.approx([1, 1, 1, 1, 1, 0.3, 0.3, 0.09]))


@pytest.mark.parametrize(
    ("aucs", "limits_leakage", "expected_epochs"),
    [
        ([0.62, 0.64, 0.66, 0.6], True, (2, 3)),
        ([0.7, 0.6, 0.6, 0.6], True, (1, 1)),
        ([0.62, 0.64, 0.66, 0.7], False, (4, 4)),
    ],
)
def test_training_stops_at_epoch_that_memorises_and_keeps_earlier_one(
    tmp_path, monkeypatch, aucs, limits_leakage, expected_epochs
):
    kept_epoch, factors = train_with_scores(
        tmp_path, monkeypatch, [0.9, 0.8, 0.7, 0.6], aucs, limits_leakage=limits_leakage
    )
    assert (kept_epoch, len(factors)) == expected_epochs


@pytest.mark.usefixtures("every_epoch_saved")
def test_early_stopping_resumes_exactly(tmp_path):
    expected, expected_stopping, train = start_training(
        tmp_path / "a" / "job", ProgressReporter(), 4
    )
    train()
    with pytest.raises(JobCancelledError):
        start_training(tmp_path / "b" / "job", CancellingReporter(), 4)[2]()
    resumed, stopping, train = start_training(tmp_path / "b" / "job", ProgressReporter(), 4)
    train()
    assert stopping.errors.tolist() == expected_stopping.errors.tolist()
    assert resumed.student.dump() == expected.student.dump()
