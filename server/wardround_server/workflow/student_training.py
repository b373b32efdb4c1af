"""Have a site train a student, and validate what it returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from wardround_common.models.weight_store import WeightStore
from wardround_common.protocol.inventory import Cohort
from wardround_common.protocol.messages import TrainReply, TrainRequest
from wardround_common.protocol.training import TrainingParameters
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.schema import Setup, TaskEntry
from wardround_server.transport.site_client import InvalidReplyError, SiteClient
from wardround_server.workflow import defaults


def build_train_request(
    inventory: DataInventory, setup: Setup, history: Sequence[TaskEntry], cohort: Cohort
) -> TrainRequest:
    """Build the request of the task that follows `history`."""
    settings, site = setup.settings, setup.tasks[len(history)].site
    epochs = settings.epochs or defaults.select_epoch_count(
        defaults.count_images(inventory, site, cohort, settings.preprocessing),
        from_scratch=_is_teacher_random(setup, history),
    )
    # The site's own resolution of the settings, since sites upgrade one at a time.
    method = inventory.replies[site].method
    update: dict[str, Any] = {"settings": method.settings}
    limit = defaults.select_epoch_limit(epochs, settings.max_epochs)
    if limit and defaults.can_stop_early(inventory, site, cohort):
        update |= {
            "epochs": limit,
            "early_stopping": True,
            "augmentation_strength": settings.augmentation_strength,
        }
    parameters = build_training_parameters(inventory, setup, history, epochs)
    return TrainRequest(**dict(parameters) | update, cohort=cohort, code=method.code)


def build_training_parameters(
    inventory: DataInventory, setup: Setup, history: Sequence[TaskEntry], epochs: int
) -> TrainingParameters:
    settings, previous = setup.settings, history[-1] if history else None
    teacher = previous.encoder if previous else setup.start
    means = previous.knowledge.means if previous and inventory.method.needs_means else None
    is_softmax = settings.head == "softmax"
    return TrainingParameters(
        encoder=teacher,
        method=settings.method,
        settings=inventory.method.settings,
        epochs=epochs,
        seed=settings.seed,
        task=len(history) + 1,
        teacher_is_random=_is_teacher_random(setup, history),
        class_count=len(inventory.plan.list_classes(len(history) + 1)),
        old_counts=previous.knowledge.counts if previous else np.zeros(0, np.int64),
        old_means=None if means is None else means[:, -teacher.spec.embedding_width :],
        old_classifier=previous.uncalibrated_head if previous and is_softmax else None,
        return_classifier=is_softmax,
        task_type=settings.task_type,
    )


def _is_teacher_random(setup: Setup, history: Sequence[TaskEntry]) -> bool:
    return not setup.settings.pretrained and (not history or history[-1].encoder == setup.start)


def train_at_site(
    sites: SiteClient, weights: WeightStore, site: str, request: TrainRequest
) -> TrainReply:
    reply, teacher = sites.call(site, request, TrainReply), request.encoder
    if not _is_compatible_state_dict(weights.read(reply.weights), weights.read(teacher.weights)):
        raise InvalidReplyError(site, "weights that contain NaN or do not fit the backbone")
    if (reply.epochs or 0) > request.epochs:
        raise InvalidReplyError(site, f"{reply.epochs} epochs instead of at most {request.epochs}")
    shape = reply.classifier.weight.shape if reply.classifier else None
    expected_shape = (request.class_count, teacher.spec.embedding_width)
    if request.return_classifier and shape != expected_shape:
        raise InvalidReplyError(site, f"a classifier of shape {shape} instead of {expected_shape}")
    return reply


def _is_compatible_state_dict(student: bytes, teacher: bytes) -> bool:
    """Whether the student is finite, and has the teacher's tensor names, shapes and dtype kinds."""
    try:
        actual, expected = safetensors.numpy.load(student), safetensors.numpy.load(teacher)
    except (SafetensorError, KeyError):
        return False
    return actual.keys() == expected.keys() and all(
        (array.shape, array.dtype.kind) == (expected[name].shape, expected[name].dtype.kind)
        and array.itemsize <= max(4, expected[name].itemsize)
        and np.isfinite(array).all()
        for name, array in actual.items()
    )
