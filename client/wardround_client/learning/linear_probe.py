"""Score an encoder by a ridge regression from its features to the labels.

The final head is a linear classifier that is solved after training, so the probe needs nothing from
a method. Its squared error does not grow with overconfidence, as cross-entropy does.
"""

from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from wardround_client.learning.task_context import UNKNOWN, TrainingSet
from wardround_client.progress import ProgressReporter
from wardround_common.encoder import Encoder, extract_features
from wardround_common.protocol.training import PROBE_IMAGE_COUNT

_MIN_CLASS_SAMPLE_SIZE = 4
_SHRINKAGE = 1.0
_MIN_DEVIATION = 1e-6


class Sample(NamedTuple):
    features: Tensor
    """(n, width)"""
    labels: Tensor
    """As `Batch.labels`."""

    def select_group(self, group: int, group_size: int) -> "Sample":
        """Return the rows that have a label in `group`, with that label alone."""
        labels = self.labels.view(len(self.labels), -1)
        rows, columns = ((labels != UNKNOWN) & (labels // group_size == group)).nonzero().T
        return Sample(self.features[rows], labels[rows, columns])


class ProbeScores(NamedTuple):
    error: float
    """The squared error on validation images, averaged within each class and then over classes."""
    membership_auc: float
    """The mean over classes of the AUC with which the prediction for an image's own class tells
    training from validation images. Each is scored by a probe fitted without it, so only the
    encoder can set them apart."""


def score_encoder(
    encoder: Encoder,
    training: TrainingSet,
    validation: TrainingSet,
    group_size: int,
    batch_size: int,
    reporter: ProgressReporter,
    *,
    is_teacher: bool = False,
) -> ProbeScores:
    """Average the scores of a probe for each group of `group_size` competing classes.

    With `is_teacher`, the sets' own features are used, if they have any.
    """
    samples = [
        _embed_sample(encoder, data, batch_size, reporter, is_teacher)
        for data in (training, validation)
    ]
    labels = samples[1].labels
    scores = [
        fit_probe(*(sample.select_group(group, group_size) for sample in samples))
        for group in (labels[labels != UNKNOWN] // group_size).unique().tolist()
    ]
    return ProbeScores(*map(fmean, zip(*scores, strict=True)))


def fit_probe(training: Sample, validation: Sample) -> ProbeScores:
    """Fit a class-balanced ridge regression to the one-hot encoding of (n,) labels."""
    classes, weights = training.labels.unique(), _compute_balanced_weights(training.labels)
    mean = weights @ training.features
    scale = (weights @ (training.features - mean).square()).sqrt().clamp_min(_MIN_DEVIATION)
    inputs, validation_inputs = ((item.features - mean) / scale for item in (training, validation))
    targets, expected = (
        (item.labels[:, None] == classes).float() - 1 / len(classes)
        for item in (training, validation)
    )
    # The dual form, since a sample has fewer rows than features.
    inverse = torch.linalg.inv(inputs @ inputs.T + torch.diag(_SHRINKAGE / weights))
    coefficients = inverse @ targets
    predictions = validation_inputs @ (inputs.T @ coefficients)
    errors = (predictions - expected).square().sum(dim=1)
    # The leave-one-out predictions of a ridge regression have this closed form.
    held_out = targets - coefficients / inverse.diagonal()[:, None]
    aucs = [
        _compute_auc(
            held_out[training.labels == label, column],
            predictions[validation.labels == label, column],
        )
        for column, label in enumerate(classes)
        if label in validation.labels
    ]
    return ProbeScores(float(_compute_balanced_weights(validation.labels) @ errors), fmean(aucs))


def _compute_auc(positive_scores: Tensor, negative_scores: Tensor) -> float:
    return float((positive_scores[:, None] - negative_scores).sign().mean() + 1) / 2


def _compute_balanced_weights(labels: Tensor) -> Tensor:
    counts = labels.bincount()
    return torch.reciprocal(counts[labels] * counts.count_nonzero())


def _sample_indices(labels: Tensor) -> Tensor:
    """Sample at most about PROBE_IMAGE_COUNT rows, equally from each class and always the same."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    classes, rows = labels[labels != UNKNOWN].unique(), labels[order].view(len(labels), -1)
    size = max(_MIN_CLASS_SAMPLE_SIZE, PROBE_IMAGE_COUNT // len(classes))
    indices: Tensor = torch.cat(
        [order[(rows == label).any(dim=1)][:size] for label in classes]
    ).unique()
    return indices


@torch.no_grad()
def _embed_sample(
    encoder: Encoder,
    data: TrainingSet,
    batch_size: int,
    reporter: ProgressReporter,
    is_teacher: bool,
) -> Sample:
    indices, features = _sample_indices(data.labels), []
    modes = [(layer, layer.training) for layer in encoder.modules()]
    encoder.eval()
    for batch_indices in indices.split(batch_size):
        images, _, cached = data.load_batch(batch_indices, encoder.device)
        is_cached = is_teacher and cached.numel()
        features.append(cached.float() if is_cached else extract_features(encoder(images)))
        reporter.advance(0)
    for layer, is_training in modes:
        layer.training = is_training
    return Sample(torch.cat(features), data.labels[indices].to(encoder.device))
