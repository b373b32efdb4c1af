"""Membership inference attacks. Each scores its targets, higher for a likelier member.

The attacker holds each target image with its label, and a reference set from the same population.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import logsumexp
from torch.nn import functional

from wardround_common.encoder import Encoder, as_images, extract_features
from wardround_server.head.lda import Discriminant


@dataclass
class Sample:
    features: np.ndarray
    labels: np.ndarray


@dataclass
class HeadRelease:
    """A head, with the training moments of its logits, which the coordinator can compute."""

    weight: np.ndarray
    bias: np.ndarray
    mean_logits: np.ndarray
    logit_covariance: np.ndarray

    def compute_residuals(self, sample: Sample) -> np.ndarray:
        return sample.features @ self.weight.T + self.bias - self.mean_logits[sample.labels]


def compute_moments(sample: Sample, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the class means and the within-class covariance."""
    means = np.stack([sample.features[sample.labels == c].mean(axis=0) for c in range(class_count)])
    residuals = sample.features - means[sample.labels]
    return means, residuals.T @ residuals / len(residuals)


def solve_ridge(covariance: np.ndarray, rows: np.ndarray, shrinkage: float) -> np.ndarray:
    return np.linalg.solve(covariance + shrinkage * np.eye(len(covariance)), rows.T).T


def fit_head(sample: Sample, class_count: int, shrinkage: float) -> HeadRelease:
    means, covariance = compute_moments(sample, class_count)
    centre = means.mean(axis=0)
    weight = solve_ridge(covariance, means - centre, shrinkage)
    bias = -(weight * (means + centre)).sum(axis=1) / 2
    return HeadRelease(weight, bias, means @ weight.T + bias, weight @ covariance @ weight.T)


def estimate_rotation(rotated_rows: np.ndarray, true_rows: np.ndarray) -> np.ndarray:
    """Fit the rotation to the vectors that the coordinator knows in both bases (Procrustes)."""
    left, _, right = np.linalg.svd(true_rows.T @ rotated_rows)
    return left @ right


def score_by_covariance(targets: Sample, means: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """A member has no component in the directions where the training images do not vary."""
    residuals = targets.features - means[targets.labels]
    distances = (solve_ridge(covariance, residuals, 1e-3) * residuals).sum(axis=1)
    return -distances / (residuals**2).sum(axis=1)


def score_by_class_means(targets: Sample, means: np.ndarray, reference: Sample) -> np.ndarray:
    """A member pulls its class's mean toward itself (Homer et al., 2008)."""
    reference_means, covariance = compute_moments(reference, len(means))
    directions = solve_ridge(covariance, means - reference_means, 1)
    residuals = targets.features - reference_means[targets.labels]
    return (residuals * directions[targets.labels]).sum(axis=1)


def score_by_loss(targets: Sample, head: HeadRelease) -> np.ndarray:
    logits = targets.features @ head.weight.T + head.bias
    is_own = np.eye(len(head.bias), dtype=bool)[targets.labels]
    return logits[is_own] - logsumexp(np.where(is_own, -np.inf, logits), axis=1)


def score_by_logit_distance(targets: Sample, head: HeadRelease) -> np.ndarray:
    """A weakly regularised head maps members close to their class's mean logits."""
    residuals = head.compute_residuals(targets)
    precision = np.linalg.pinv(head.logit_covariance, 1e-6, hermitian=True)
    return -(residuals @ precision * residuals).sum(axis=1)


def score_by_head_weights(
    targets: Sample,
    head: HeadRelease,
    reference: Sample,
    shrinkage: float,
    coarse_means: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """A member pulls its class's weights toward itself, compared with a head fitted without it.

    Returns (6, targets). The compared head is plain LDA, or wardround's for these `coarse_means`
    and `counts`. The difference is taken as it is, whitened, or with the shrinkage undone.
    """
    means, covariance = compute_moments(reference, len(counts))
    second_moment = covariance + (means.T * counts / counts.sum()) @ means
    reference_weights = [
        solve_ridge(covariance, means - means.mean(axis=0), shrinkage),
        Discriminant(means, coarse_means, second_moment, counts).solve_weights(shrinkage),
    ]
    plain = np.vstack([head.weight - weight for weight in reference_weights])
    whitened = solve_ridge(covariance, plain, 1)
    directions = np.vstack([plain, whitened, whitened @ covariance + shrinkage * whitened])
    products = (targets.features - means[targets.labels]) @ directions.T
    return products.reshape(len(products), -1, len(counts))[
        np.arange(len(products)), :, targets.labels
    ].T


def score_by_head_change(
    old_targets: Sample, new_targets: Sample, old_head: HeadRelease, new_head: HeadRelease
) -> np.ndarray:
    """A new member's own logit moves more than a non-member's. Returns (2, targets).

    The two samples are the same images, in each head's standardisation.
    """
    changes = new_head.compute_residuals(new_targets)[:, : len(old_head.bias)]
    changes = changes - old_head.compute_residuals(old_targets)
    changes -= changes.mean(axis=1, keepdims=True)
    own_changes = changes[np.arange(len(changes)), new_targets.labels]
    return np.stack([own_changes, np.abs(own_changes - np.median(own_changes))])


def score_by_joint_logits(
    residuals: np.ndarray, is_member: np.ndarray, reference_residuals: np.ndarray
) -> np.ndarray:
    """A Gaussian likelihood ratio on the concatenated logit residuals of several heads.

    The attacker is also given every other member, to learn their covariance from.
    """
    variances, axes = np.linalg.eigh(np.cov(reference_residuals.T))
    is_kept = variances > 1e-9 * variances.max()
    whitened = residuals @ axes[:, is_kept] / np.sqrt(variances[is_kept])
    scatter, scores = whitened[is_member].T @ whitened[is_member], []
    for row, in_scatter in zip(whitened, is_member, strict=True):
        covariance = (scatter - in_scatter * np.outer(row, row)) / (is_member.sum() - in_scatter)
        scores.append(row @ row - row @ solve_ridge(covariance, row, 1e-2))
    return np.array(scores)


def list_attacked_parameters(encoder: Encoder) -> list[torch.Tensor]:
    """The weight matrices of the last quarter of the layers, which hold most parameters."""
    matrices = [parameter for parameter in encoder.parameters() if parameter.dim() > 1]
    return matrices[-len(matrices) // 4 :]


def compute_loss(
    encoder: Encoder, head: HeadRelease, pixels: np.ndarray, labels: np.ndarray
) -> torch.Tensor:
    """`head` reads raw features. Its logits are scaled down so that no gradient vanishes."""
    features = extract_features(encoder(as_images(pixels, encoder.device)))
    logits = features @ features.new_tensor(head.weight).T + features.new_tensor(head.bias)
    spread = float(head.mean_logits.std())
    return functional.cross_entropy(logits / spread, torch.tensor(labels, device=encoder.device))


def score_by_student_weights(
    teacher: Encoder, student: Encoder, head: HeadRelease, pixels: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """White box: the cosine between an image's negative gradient and the change in weights."""
    teacher.requires_grad_(False)
    parameters = [p.requires_grad_() for p in list_attacked_parameters(teacher)]
    changes = [
        (old - new).detach()
        for old, new in zip(parameters, list_attacked_parameters(student), strict=True)
    ]
    scores = []
    for index in range(len(labels)):
        loss = compute_loss(teacher, head, pixels[[index]], labels[[index]])
        gradients = torch.autograd.grad(loss, parameters)
        product = sum((g * change).sum() for g, change in zip(gradients, changes, strict=True))
        scores.append(float(product / torch.nn.utils.get_total_norm(gradients)))
    return np.array(scores)
