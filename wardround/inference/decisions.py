"""Turn logits into predictions: prevalence, operating points, and one prediction per patient."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from scipy.special import logit

from wardround_common.arrays import Floats
from wardround_common.errors import ConfigError, format_list
from wardround_common.models.model_file import ModelCard
from wardround_common.names import normalize_name
from wardround_common.task_types import TASK_TYPES

_SHARE_SUM_TOLERANCE = 0.01
_NO_FINDING = "none"


@dataclass(frozen=True)
class Prediction:
    """The classification of one image or volume, or of one patient."""

    path: str
    """The file or directory; for an in-memory input, "inputs[INDEX]"."""
    label: str
    """The likeliest class. For a multi-label model: the positive findings joined by |, or none."""
    confidence: float
    """The probability of `label`, taking findings as independent."""
    probabilities: dict[str, float]
    unfamiliar: bool | None
    """Whether the image is out of distribution. None if the model has no reference for that."""
    patient: str | None = None
    positive: dict[str, bool] = field(default_factory=dict)
    """For each class with a threshold: whether its unadjusted probability is at least that."""
    image_count: int = 1


def compute_log_prior(card: ModelCard, prevalence: Mapping[str, float]) -> Floats:
    """Return the offset to the logits.

    Classes not in `prevalence` share the remainder equally. Findings not in it are unchanged.
    """
    classes = card.classes
    indices = {normalize_name(name): index for index, name in enumerate(classes)}
    shares: dict[int, float] = {}
    for name, share in prevalence.items():
        index = indices.get(normalize_name(name))
        if index is None or index in shares:
            raise ConfigError(
                f"prevalence has an unknown or repeated class {name!r}. "
                f"The model's classes are {format_list(classes)}."
            )
        if not 0 < share < 1:
            raise ConfigError(
                f"The prevalence of {name!r} must be above 0 and below 1, got {share}. "
                "Write 2% as 0.02."
            )
        shares[index] = share
    if card.task_type == "multi-label":
        offsets = np.zeros(len(classes))
        for index, share in shares.items():
            # An uncalibrated finding's threshold is its training prevalence.
            offsets[index] = logit(share) - logit(
                (card.thresholds | card.prevalence)[classes[index]]
            )
        return offsets
    total, other_count = math.fsum(shares.values()), len(classes) - len(shares)
    if total >= 1 if other_count else abs(total - 1) > _SHARE_SUM_TOLERANCE:
        expected = "less than 1, as some classes have none" if other_count else "1"
        raise ConfigError(f"The prevalence shares must sum to {expected}, got {total:g}.")
    remainder = (1 - total) / max(other_count, 1)
    log_prior: Floats = np.log([shares.get(index, remainder) for index in range(len(classes))])
    return log_prior


def make_prediction(
    card: ModelCard, path: str, logits: Floats, log_prior: Floats | None
) -> Prediction:
    """Interpret one case's (classes,) `logits`. Thresholds apply before `log_prior`."""
    activate = TASK_TYPES[card.task_type].compute_probabilities
    unadjusted = dict(zip(card.classes, activate(logits).tolist(), strict=True))
    positive = {name: unadjusted[name] >= threshold for name, threshold in card.thresholds.items()}
    probabilities = unadjusted
    if log_prior is not None:
        probabilities = dict(zip(card.classes, activate(logits + log_prior).tolist(), strict=True))
    label, confidence = _select_label(card, probabilities, positive)
    return Prediction(path, label, confidence, probabilities, unfamiliar=None, positive=positive)


def _select_label(
    card: ModelCard, probabilities: Mapping[str, float], positive: Mapping[str, bool]
) -> tuple[str, float]:
    if card.task_type == "single-label":
        return max(probabilities.items(), key=lambda item: item[1])
    label = "|".join(name for name in probabilities if positive[name]) or _NO_FINDING
    return label, math.prod(p if positive[name] else 1 - p for name, p in probabilities.items())


def combine_by_patient(card: ModelCard, predictions: Sequence[Prediction]) -> list[Prediction]:
    """Average each patient's probabilities. An image without a patient stays on its own.

    A patient is positive or unfamiliar if any image is. The thresholds were set on single images,
    so applying them to a mean could miss the target sensitivity.
    """
    groups: dict[str | int, list[Prediction]] = defaultdict(list)
    for index, prediction in enumerate(predictions):
        groups[prediction.patient or index].append(prediction)
    return [_combine_predictions(card, images) for images in groups.values()]


def _combine_predictions(card: ModelCard, images: Sequence[Prediction]) -> Prediction:
    first = images[0]
    means = {name: fmean(i.probabilities[name] for i in images) for name in first.probabilities}
    positive = {name: any(i.positive[name] for i in images) for name in first.positive}
    label, confidence = _select_label(card, means, positive)
    return Prediction(
        path=first.path,
        label=label,
        confidence=confidence,
        probabilities=means,
        unfamiliar=None if first.unfamiliar is None else any(i.unfamiliar for i in images),
        patient=first.patient,
        positive=positive,
        image_count=len(images),
    )
