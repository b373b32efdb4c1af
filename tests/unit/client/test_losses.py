"""Each loss, compared with an independent NumPy implementation of its formula."""

from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy, multivariate_normal

from wardround_client.learning import losses
from wardround_client.methods.mutual_distillation import ClassGaussians

pytestmark = pytest.mark.parametrize("seed", range(3))


def to_tensors(*arrays):
    return [torch.tensor(array) for array in arrays]


def normalize_vector(array):
    return array.ravel() / np.sqrt((array**2).sum())


@pytest.mark.parametrize("labels", [[0, 0, 2, 2, 3, 3, 3], [2, 2, 2, 2]])
def test_triplet_loss_matches_formula(seed, labels):
    rng = np.random.default_rng(seed)
    points, old_means = rng.normal(size=(len(labels), 5)), rng.normal(size=(2, 5))
    hinges = []
    for a, p in permutations(range(len(labels)), 2):
        for negative, label in [
            *zip(points, labels, strict=True),
            *zip(old_means, [0, 1], strict=True),
        ]:
            if labels[a] == labels[p] != label:
                positive_distance = (
                    (normalize_vector(points[a]) - normalize_vector(points[p])) ** 2
                ).sum()
                negative_distance = (
                    (normalize_vector(points[a]) - normalize_vector(negative)) ** 2
                ).sum()
                hinges.append(positive_distance - negative_distance + 0.3)
    expected = np.mean([hinge for hinge in hinges if hinge > 0])
    assert losses.compute_triplet_loss(
        *to_tensors(points, labels, old_means), 0.3
    ).item() == pytest.approx(expected)


def test_attention_loss_matches_formula(seed):
    rng = np.random.default_rng(seed)
    student, teacher = ([rng.normal(size=(4, c, s, s)) for c, s in [(2, 5), (3, 2)]] for _ in "st")
    expected = sum(
        np.sqrt(((normalize_vector(student_map[n]) - normalize_vector(teacher_map[n])) ** 2).sum())
        / 4
        for student_map, teacher_map in zip(student, teacher, strict=True)
        for n in range(4)
    )
    loss = losses.compute_attention_loss(to_tensors(*student), to_tensors(*teacher))
    assert loss.item() == pytest.approx(expected)


def test_covariance_loss_matches_formula(seed):
    rows = np.random.default_rng(seed).normal(size=(6, 4))
    covariance = sum(np.outer(row, row) for row in rows - rows.mean(axis=0)) / 5
    expected = sum(covariance[i, j] ** 2 for i, j in permutations(range(4), 2)) / 4
    assert losses.compute_covariance_loss(*to_tensors(rows)).item() == pytest.approx(expected)


def test_embedding_distance_matches_formula(seed):
    student, teacher = np.random.default_rng(seed).normal(size=(2, 6, 4))
    expected = np.mean([np.sqrt(difference @ difference) for difference in student - teacher])
    assert losses.compute_embedding_distance(*to_tensors(student, teacher)).item() == pytest.approx(
        expected
    )


def test_distance_losses_with_equal_inputs_have_zero_gradient(seed):
    teacher = torch.tensor(np.random.default_rng(seed).normal(size=(3, 4)))
    student = teacher.clone().requires_grad_()
    loss = losses.compute_embedding_distance(student, teacher)
    (loss + losses.compute_attention_loss([student], [teacher])).backward()
    assert not student.grad.any()


def test_feature_loss_matches_formula(seed):
    rng = np.random.default_rng(seed)
    (student, teacher), scale = rng.normal(size=(2, 4, 3)), rng.uniform(1, 2, 3)
    changes = [(student[n, f] - teacher[n, f]) ** 2 / scale[f] ** 2 for n, f in np.ndindex(4, 3)]
    loss = losses.compute_feature_loss(*to_tensors(student, teacher, scale))
    assert loss.item() == pytest.approx(np.mean(changes))


def test_feature_loss_with_large_difference_has_bounded_gradient(seed):
    student = torch.tensor([[1e3 * (1 + seed)]], requires_grad=True)
    losses.compute_feature_loss(student, torch.zeros(1, 1), torch.ones(1)).backward()
    assert student.grad.item() == 20


def test_label_divergence_equals_kl_from_one_hot_labels(seed):
    rng = np.random.default_rng(seed)
    logits, labels, weights = rng.normal(size=(5, 3)), rng.integers(3, size=5), rng.uniform(size=5)
    divergences = [entropy(np.eye(3)[labels[n]], softmax(logits[n] / 2)) for n in range(5)]
    loss = losses.compute_label_divergence(*to_tensors(logits, labels, weights), 2)
    assert loss.item() == pytest.approx(weights @ divergences / 5)


def test_soft_cross_entropy_matches_formula(seed):
    student, teacher = np.random.default_rng(seed).normal(size=(2, 5, 3))
    expected = np.mean(
        [-softmax(teacher[n] / 2) @ np.log(softmax(student[n] / 2)) for n in range(5)]
    )
    assert losses.compute_soft_cross_entropy(
        *to_tensors(student, teacher), 2
    ).item() == pytest.approx(expected)


def test_gaussian_log_joint_softmax_equals_bayes_posterior(seed):
    rng = np.random.default_rng(seed)
    outputs, means, priors = rng.normal(size=(5, 4)), rng.normal(size=(3, 4)), [5.0, 20.0, 75.0]
    covariances = np.stack([np.cov(rng.normal(size=(4, 9))) for _ in range(3)])
    joint = np.stack(
        [multivariate_normal(means[c], covariances[c]).pdf(outputs) * priors[c] for c in range(3)]
    ).T
    log_joint = losses.compute_gaussian_log_joint(*to_tensors(outputs, means, covariances, priors))
    assert log_joint.softmax(1).numpy() == pytest.approx(joint / joint.sum(1)[:, None], abs=1e-6)


def test_class_gaussians_give_shrunk_moving_estimates(seed):
    batches = np.random.default_rng(seed).normal(size=(2, 8, 3)).astype(np.float32)
    labels = np.array([0, 0, 0, 1, 1, 1, 1, 1])
    gaussians = ClassGaussians(2, 3)
    for batch in batches:
        gaussians.update(*to_tensors(batch, labels))
    means, covariances = gaussians.compute_estimates()
    class_covariances = []
    for label in (0, 1):
        rows = np.concatenate(batches[:, labels == label])
        weights = np.repeat([0.95, 1], len(rows) // 2)
        assert means[label].numpy() == pytest.approx(np.average(rows, 0, weights), abs=1e-5)
        class_covariances.append(np.cov(rows.T, aweights=weights, ddof=0))
    pooled = (3 * class_covariances[0] + 5 * class_covariances[1]) / 8
    expected = (np.array(class_covariances) + pooled) / 2 + 0.5 * np.eye(3)
    assert covariances.numpy() == pytest.approx(expected, abs=1e-5)
