"""The handler that trains a student."""

from typing import Any, NamedTuple

import numpy as np

from wardround_client import methods
from wardround_client.errors import SiteError
from wardround_client.learning.checkpoints import Losses
from wardround_client.learning.early_stopping import EarlyStopping
from wardround_client.learning.finding_set import FindingSet
from wardround_client.learning.method import Learner
from wardround_client.learning.task_context import TrainingSet, make_lesson
from wardround_client.learning.training import train_student
from wardround_client.privacy.release_filter import Result
from wardround_client.worker.handlers.context import JobContext
from wardround_common.encoder import Encoder
from wardround_common.models.weight_store import WeightStore
from wardround_common.plan_options import POOLED
from wardround_common.protocol.base import Split
from wardround_common.protocol.commands import compute_job_id
from wardround_common.protocol.messages import TrainReply, TrainRequest


class TrainingResult(NamedTuple):
    learner: Learner[Any]
    losses: Losses
    epochs: int | None
    """With early stopping, the number that were run."""


def handle_train(request: TrainRequest, context: JobContext) -> Result:
    learner, losses, epochs = train_learner(request, context)
    reply = TrainReply(
        weights=_store_student(context.data.weights, learner.student, request),
        losses=tuple(losses),
        classifier=learner.build_head() if request.return_classifier else None,
        epochs=epochs,
    )
    return Result(reply)


def train_learner(request: TrainRequest, context: JobContext) -> TrainingResult:
    data, reporter, method = context.data, context.reporter, methods.load_method(request.method)
    if method.learner is None or methods.hash_method_code(request.method) != request.code:
        message = f"The code of {request.method} changed during the run. Restart the coordinator."
        raise SiteError("method", message)
    needs_features = method.needs_features or method.needs_means
    training_set = _load_training_set(request, context, needs_features)
    lesson = make_lesson(request, data.features.load_encoder(request.encoder), training_set)
    learner = method.learner(methods.validate_settings(request.method, request.settings), lesson)
    checkpoint = data.directory.cache / "checkpoints" / f"{compute_job_id(request)}.checkpoint"
    stopping = None
    if request.early_stopping:
        # An upper bound must converge, and a random teacher is no baseline for memorisation.
        limits_leakage = request.method != POOLED and not request.teacher_is_random
        validation_set = _load_validation_set(request, context, needs_features and limits_leakage)
        stopping = EarlyStopping(
            learner, training_set, validation_set, request.epochs, limits_leakage=limits_leakage
        )
    losses = train_student(learner, training_set, request, checkpoint, reporter, stopping)
    return TrainingResult(learner, losses, int(stopping.finished_count) if stopping else None)


def _load_validation_set(
    request: TrainRequest, context: JobContext, needs_features: bool
) -> TrainingSet:
    """Load the classes that reach the evaluation floor, since the stopping epoch is released."""
    splits = context.data.catalog.get_splits(request.cohort, "val")
    cohort = tuple(
        class_ref
        for class_ref, split in zip(request.cohort, splits, strict=True)
        if len({case.unit for case in split.cases}) >= context.data.config.evaluation_floor
    )
    if not cohort:
        raise SiteError("policy", "Early stopping needs validation patients above its floor.")
    request = request.model_copy(update={"cohort": cohort})
    return _load_training_set(request, context, needs_features, split_name="val")


def _load_training_set(
    request: TrainRequest, context: JobContext, needs_features: bool, split_name: Split = "train"
) -> TrainingSet:
    data, has_findings = context.data, request.task_type == "multi-label"
    class_splits = splits = data.catalog.get_splits(request.cohort, split_name)
    if has_findings:
        cases = {case.digest: case for split in splits for case in split.cases}
        splits = [data.catalog.make_split(map(cases.__getitem__, sorted(cases)), split_name).cached]
    images = [data.images.get(split, request.encoder.spec) for split in splits]
    pixels, bag_sizes = [item.pixels for item in images], [item.slab_counts for item in images]
    features = None
    if needs_features:
        features = data.features.get(request.encoder, splits, context.reporter)
    labels = [class_ref.index for class_ref in request.cohort]
    if not has_findings:
        return TrainingSet(pixels, features, labels, list(map(len, splits)), bag_sizes)
    class_cases = {
        label: np.array([splits[0].indices[case.digest] for case in split.cases])
        for label, split in zip(labels, class_splits, strict=True)
    }
    return FindingSet(pixels[0], features[0] if features else None, bag_sizes[0], class_cases)


def _store_student(weights: WeightStore, student: Encoder, request: TrainRequest) -> str:
    content = student.dump(half_precision=True)
    # A change from random weights is as large as they are, and an upper bound must lose nothing.
    # A softmax head is not solved again, so it needs the weights that it was trained with.
    if request.teacher_is_random or request.method == POOLED or request.return_classifier:
        return weights.add(content)
    return weights.add_compressed(content, request.encoder.weights)
