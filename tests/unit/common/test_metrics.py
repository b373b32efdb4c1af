import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as reference

from wardround_common import metrics


@given(st.integers(0, 1000), st.integers(2, 5), st.floats(0.2, 6))
def test_metrics_from_counts_match_scikit_learn(seed, class_count, sharpness):
    rng = np.random.default_rng(seed)
    classes = range(class_count)
    labels = np.repeat(classes, rng.integers(40, 90, class_count))
    logits = sharpness * (rng.normal(size=(len(labels), class_count)) + np.eye(class_count)[labels])
    confusion = np.stack([metrics.count_predictions(logits[labels == c]) for c in classes])
    histograms = sum(metrics.compute_score_histograms(logits[labels == c], c) for c in classes)
    predicted = logits.argmax(axis=1)
    assert metrics.compute_balanced_accuracy(confusion) == pytest.approx(
        reference.balanced_accuracy_score(labels, predicted)
    )
    precision, recall, f1, _ = reference.precision_recall_fscore_support(labels, predicted)
    for c in classes:
        specificity = reference.recall_score(labels != c, predicted != c)
        assert metrics.compute_class_scores(confusion, c) == pytest.approx(
            {
                "sensitivity": recall[c],
                "specificity": specificity,
                "precision": precision[c],
                "f1": f1[c],
            }
        )
        exact = reference.roc_auc_score(labels == c, softmax(logits, axis=1)[:, c])
        assert metrics.compute_auroc(histograms[c]) == pytest.approx(exact, abs=0.01)


def test_log_loss_is_minimal_at_true_temperature():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(6000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    sums = sum(metrics.sum_log_losses(8 * logits[labels == c], c) for c in range(3))
    assert metrics.TEMPERATURES[sums.argmin()] == 8


def test_forgetting_uses_best_earlier_score_and_transfer_uses_first():
    matrix = [[0.8], [0.9, 0.7], [0.6, 0.75, 0.5]]
    assert metrics.compute_forgetting(matrix) == pytest.approx((0.3 - 0.05) / 2)
    assert metrics.compute_backward_transfer(matrix) == pytest.approx((-0.2 + 0.05) / 2)


def test_metrics_with_missing_score_return_none():
    assert metrics.compute_forgetting([[0.9]]) is None
    assert metrics.compute_forgetting([[None], [None, 0.7], [None, 0.6, 0.5]]) is None
    assert metrics.compute_balanced_accuracy(np.array([[3, 1], [0, 0]])) is None
    assert metrics.compute_auroc(np.array([[0, 0], [1, 2]])) is None
