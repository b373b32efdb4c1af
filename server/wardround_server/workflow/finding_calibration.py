"""Calibrate each finding and set its threshold, from pooled histograms of validation scores."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from wardround_common import membership_audit, metrics
from wardround_common.arrays import Floats, Integers
from wardround_common.models.head import Head
from wardround_common.names import normalize_name
from wardround_common.protocol.aggregation import Scope
from wardround_common.protocol.findings import FindingValidationReply, FindingValidationRequest
from wardround_common.protocol.inventory import Cohort
from wardround_common.task_types import ABSENT, MULTI_LABEL, PRESENT
from wardround_server.aggregation.aggregator import Aggregator, InvalidSumError
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.head.builder import Candidate, HeadBuilder
from wardround_server.storage.schema import FindingThreshold
from wardround_server.workflow.evidence import select_cutoff_bin
from wardround_server.workflow.validation import ValidatedModel

# A score that ranks the validation images no better than chance gives nearly the prevalence.
_MIN_SLOPE = 0.01


class Calibration(NamedTuple):
    """The log-odds of a finding are `slope * score + intercept`."""

    slope: float
    intercept: float
    log_loss: float


def validate_findings(
    aggregator: Aggregator,
    inventory: DataInventory,
    candidates: Sequence[Candidate],
    cohorts: dict[str, Cohort],
    builder: HeadBuilder,
) -> list[ValidatedModel]:
    """Like `validate_candidates`. A finding needs enough patients both with and without it."""
    carried = builder.carried.list_thresholds() if builder.carried else {}
    class_count = len(candidates[0].model.head.bias)
    patient_counts = np.reshape(inventory.sum_counts(cohorts, "val_patients", class_count), (-1, 2))
    is_validated = patient_counts.min(axis=1) >= inventory.validation_floor
    cohorts = {
        site: selected
        for site, cohort in cohorts.items()
        if (selected := tuple(ref for ref in cohort if is_validated[ref.index // 2]))
    }
    if not cohorts:
        return [_calibrate_candidate(candidate, inventory, {}, carried) for candidate in candidates]
    scopes = {
        site: Scope(evaluation=cohort, training=builder.scopes.get(site, Scope()).training)
        for site, cohort in cohorts.items()
    }
    request = FindingValidationRequest(
        round=aggregator.create_round(scopes), candidates=tuple(c.model for c in candidates)
    )
    sums, _ = aggregator.sum_replies(request, scopes, FindingValidationReply)
    image_counts = inventory.sum_counts(cohorts, "val", class_count)
    is_negative = any((total < 0).any() for total in sums.values())
    if is_negative or (sums["scores"].sum(axis=2) != image_counts).any():
        raise InvalidSumError(scopes, "its counts do not add up to the number of images")
    return [
        _calibrate_candidate(
            candidate,
            inventory,
            {name: total[position].astype(int) for name, total in sums.items()},
            carried,
        )
        for position, candidate in enumerate(candidates)
    ]


def fit_calibration(histogram: Integers) -> Calibration:
    """Fit Platt scaling to (absent/present, bins) counts of scores.

    Platt's smoothed targets keep the slope finite where the scores separate the two.
    """
    negatives, positives = histogram.sum(axis=1)
    targets = np.array([1 / (negatives + 2), (positives + 1) / (positives + 2)])
    totals, expected = histogram.sum(axis=0), targets @ histogram
    inputs = np.stack([metrics.SCORE_CENTRES, np.ones(metrics.SCORE_BINS)])

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        log_odds = parameters @ inputs
        loss = totals @ np.logaddexp(0, log_odds) - expected @ log_odds
        return loss, inputs @ (totals * scipy.special.expit(log_odds) - expected)

    start = [_MIN_SLOPE, np.log(positives / negatives)]
    bounds = [(_MIN_SLOPE, None), (None, None)]
    result = scipy.optimize.minimize(compute_loss, start, jac=True, bounds=bounds, tol=1e-12)
    slope, intercept = result.x
    return Calibration(slope, intercept, result.fun / totals.sum())


def _calibrate_candidate(
    candidate: Candidate,
    inventory: DataInventory,
    sums: Mapping[str, Integers],
    carried_thresholds: Mapping[str, FindingThreshold],
) -> ValidatedModel:
    """Give each absent class a zero row, and each present one its log-odds over the threshold."""
    model, plan = candidate.model, inventory.plan
    classes = plan.list_classes(len(plan.tasks))
    targets = {normalize_name(name): value for name, value in plan.target_sensitivity.items()}
    weight, bias = np.zeros(model.head.weight.shape), np.zeros(len(model.head.bias))
    thresholds, aurocs, losses = {}, [], []
    for group in MULTI_LABEL.group_classes(len(bias)):
        absent, present = group[ABSENT], group[PRESENT]
        name, slope, cutoff = classes[present], 1.0, 0.0
        if sums and (histogram := sums["scores"][group]).any():
            calibration, target = fit_calibration(histogram), targets.get(normalize_name(name))
            slope, cutoff = calibration.slope, _select_cutoff(histogram, calibration, target)
            thresholds[name] = FindingThreshold(
                log_odds=slope * cutoff + calibration.intercept,
                prevalence=histogram[PRESENT].sum() / histogram.sum(),
                target_sensitivity=target,
            )
            aurocs.append(metrics.compute_auroc(histogram))
            losses.append(calibration.log_loss)
        else:
            counts = candidate.class_means.counts
            prior = FindingThreshold(log_odds=np.log(counts[present] / counts[absent]))
            thresholds[name] = carried_thresholds.get(name, prior)
        weight[present] = slope * (model.head.weight[present] - model.head.weight[absent])
        bias[present] = slope * (model.head.bias[present] - model.head.bias[absent] - cutoff)
    reference = model.reference
    return ValidatedModel(
        encoder=model.encoder,
        class_means=candidate.class_means,
        reference=reference.with_limit(sums["distances"]) if reference and sums else reference,
        head=Head(weight=weight, bias=bias),
        shrinkage=candidate.shrinkage,
        score=metrics.compute_mean(aurocs),
        log_loss=sum(losses),
        membership_auc=membership_audit.compute_membership_auc(sums["membership"])
        if sums
        else None,
        thresholds=thresholds,
    )


def _select_cutoff(histogram: Integers, calibration: Calibration, target: float | None) -> float:
    """Return the score that reaches the `target` sensitivity, or else gives the prevalence.

    For a calibrated probability, the latter maximizes sensitivity plus specificity.
    """
    if target:
        cutoff_bin = select_cutoff_bin(histogram[PRESENT], target)
        return float(metrics.SCORE_EDGES[max(cutoff_bin - 1, 0)])
    negatives, positives = histogram.sum(axis=1)
    return float(np.log(positives / negatives) - calibration.intercept) / calibration.slope
