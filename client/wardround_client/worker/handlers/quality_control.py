"""Handlers that check a contribution, and compare the final model with a local baseline."""

import logging
from statistics import fmean

from wardround_client.privacy.release_filter import Result
from wardround_client.quality_control import verdicts
from wardround_client.quality_control.local_baseline import fit_local_head
from wardround_client.quality_control.misclassified import iter_misclassified
from wardround_client.quality_control.paired_difference import (
    PairedResults,
    compute_paired_difference,
)
from wardround_client.quality_control.site_report import write_site_report
from wardround_client.worker.handlers.context import JobContext
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.head import Head
from wardround_common.protocol.base import Split
from wardround_common.protocol.inventory import Cohort
from wardround_common.protocol.quality_control import (
    BaselineScores,
    HarmCheckReply,
    HarmCheckRequest,
    LabelCheckReply,
    LabelCheckRequest,
    SiteReportReply,
    SiteReportRequest,
)

logger = logging.getLogger(__name__)


def handle_label_check(request: LabelCheckRequest, context: JobContext) -> Result:
    patients = _list_patients_above_floor(request.cohort, "train", context)
    logits = _compute_logits(request.encoder, request.head, request.cohort, "train", context)
    pairs = verdicts.find_swapped_pairs(logits, patients)
    names = {class_ref.index: class_ref.name for class_ref in request.cohort}
    for first, second in pairs:
        logger.warning(
            "The labels %r and %r contradict the model: they are swapped here or at another site.",
            *(names[first], names[second]),
        )
    return Result(LabelCheckReply(swapped_pairs=tuple(pairs)))


def handle_harm_check(request: HarmCheckRequest, context: JobContext) -> Result:
    cohort = request.cohort
    harmed = verdicts.find_harmed_classes(
        _compute_logits(request.previous_encoder, request.previous_head, cohort, "val", context),
        _compute_logits(request.encoder, request.head, cohort, "val", context),
        _list_patients_above_floor(cohort, "val", context),
        request.shared_classes,
    )
    return Result(HarmCheckReply(harmed_classes=tuple(harmed)))


def handle_site_report(request: SiteReportRequest, context: JobContext) -> Result:
    data = context.data
    logits = _compute_logits(request.encoder, request.head, request.cohort, "test", context)
    scores = _compare_with_baseline(request, logits, context)
    splits = data.catalog.get_splits(request.cohort, "test")
    misclassified = [
        case
        for split, index in zip(splits, logits, strict=True)
        for case in iter_misclassified(split, logits[index], index, request.class_names)
    ]
    write_site_report(data, request, scores, misclassified, sum(map(len, splits)))
    # If a patient was withdrawn meanwhile, the job's guard deletes the report and raises.
    context.reporter.advance(0)
    if scores and not request.return_accuracies:
        scores = scores.model_copy(update={"local": None, "federated": None})
    return Result(SiteReportReply(scores=scores))


def _compare_with_baseline(
    request: SiteReportRequest, federated_logits: verdicts.Logits, context: JobContext
) -> BaselineScores | None:
    cohort, encoder = request.training, request.baseline_encoder
    patients = _list_patients_above_floor(cohort, "test", context)
    if len(patients) < 2:
        return None
    head = fit_local_head(
        context.data.embed_split(encoder, cohort, "train", context.reporter),
        context.data.embed_split(encoder, cohort, "val", context.reporter),
    )
    local_logits = _compute_logits(encoder, head, cohort, "test", context)
    results = [
        PairedResults(
            patients[index],
            federated_logits[index].argmax(axis=1) == index,
            logits.argmax(axis=1) == local_index,
        )
        for local_index, (index, logits) in enumerate(local_logits.items())
        if index in patients
    ]
    difference = compute_paired_difference(results)
    return BaselineScores(
        classes=tuple(patients),
        patient_count=len(set().union(*patients.values())),
        federated=fmean(result.first.mean() for result in results),
        local=fmean(result.second.mean() for result in results),
        # Exact fractions would reveal the counts of single classes.
        difference=round(difference.estimate, 3),
        interval=(round(difference.lower, 3), round(difference.upper, 3)),
    )


def _list_patients_above_floor(
    cohort: Cohort, split: Split, context: JobContext
) -> verdicts.Patients:
    splits = context.data.catalog.get_splits(cohort, split)
    return {
        class_ref.index: [case.unit for case in class_split.cases]
        for class_ref, class_split in zip(cohort, splits, strict=True)
        if len({case.unit for case in class_split.cases}) >= context.data.config.evaluation_floor
    }


def _compute_logits(
    encoder: EncoderRef, head: Head, cohort: Cohort, split: Split, context: JobContext
) -> verdicts.Logits:
    groups = context.data.embed_split(encoder, cohort, split, context.reporter)
    return {
        class_ref.index: head.compute_logits(features)
        for class_ref, features in zip(cohort, groups, strict=True)
    }
