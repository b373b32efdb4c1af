"""Builds a learner and its training data without a site."""

import numpy as np
import torch

from support.samples import make_image
from wardround_client import methods
from wardround_client.learning.task_context import TrainingSet, make_lesson
from wardround_client.progress import JobCancelledError, ProgressReporter
from wardround_common.encoder import Encoder
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.plan_options import Options
from wardround_common.protocol.inventory import ClassRef
from wardround_common.protocol.messages import TrainRequest
from wardround_common.runtime.devices import select_fast_dtype
from wardround_server.workflow.backbones import create_initial_encoder

TRAINING_METHODS = [name for name in methods.ALLOWED if methods.load_method(name).learner]
DUMMY_DIGEST = "0" * 64


def make_second_task(
    method,
    backbone="test_resnet",
    labels=(2, 3),
    device="cpu",
    dtype=None,
    teacher_is_random=False,
    **settings,
):
    """Return (learner, data, request, teacher) for a task that follows two old classes."""
    initial_encoder = create_initial_encoder(Options(pretrained=False), backbone, 32)
    device = torch.device(device)
    teacher = Encoder.load(
        initial_encoder.spec, initial_encoder.dump(), device, dtype or select_fast_dtype(device)
    )
    width = initial_encoder.spec.embedding_width
    groups = [np.stack([make_image(str(label), n) for n in range(9)]) for label in range(4)]
    features = list(map(teacher.compute_features, groups))
    means = np.stack([group[:, -width:].mean(axis=0) for group in features])
    data = TrainingSet(
        [groups[label] for label in labels],
        [features[label] for label in labels],
        labels,
        [9] * len(labels),
    )
    request = TrainRequest(
        encoder=EncoderRef(spec=initial_encoder.spec, weights=DUMMY_DIGEST),
        cohort=[ClassRef(name=str(label), index=label, manifest=DUMMY_DIGEST) for label in labels],
        method=method,
        settings={"batch_size": 6, "learning_rate": 1e-3, **settings},
        code=DUMMY_DIGEST,
        epochs=3,
        seed=0,
        task=2,
        teacher_is_random=teacher_is_random,
        class_count=max(labels) + 1,
        old_counts=np.array([9, 9]),
        old_means=means[:2],
        old_classifier=None,
        return_classifier=False,
    )
    lesson = make_lesson(request, teacher, data)
    learner = methods.load_method(method).learner(
        methods.validate_settings(method, request.settings), lesson
    )
    return learner, data, request, teacher


class CancellingReporter(ProgressReporter):
    """Cancels the job once more than half of it is done."""

    def advance(self, count):
        super().advance(count)
        if self.progress.done > 0.5 * self.progress.total:
            raise JobCancelledError
