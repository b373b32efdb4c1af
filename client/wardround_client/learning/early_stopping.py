"""Early stopping on a site's validation images: at convergence, or before the student memorises."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wardround_client.learning.linear_probe import score_encoder
from wardround_client.learning.method import Learner
from wardround_client.learning.task_context import TrainingSet
from wardround_client.progress import ProgressReporter

_MIN_RELATIVE_IMPROVEMENT = 0.005
# After this many epochs without improvement the learning rate decays, and then training stops.
_DECAY_EPOCHS, _STOP_EPOCHS = 2, 5
_DECAY_FACTOR = 0.3
# Of the student over its teacher. On images that neither has seen, it stays within about 0.02.
_MAX_MEMBERSHIP_AUC_GAIN = 0.05


class EarlyStopping(nn.Module):
    """Tracks the best epoch. It adds itself to `learner`, so that checkpoints include its state.

    With `limits_leakage`, it also stops at the first epoch that sets the training images apart from
    the validation images. That epoch cannot be the best, unless it is the only one.
    """

    errors: Tensor
    """(max_epochs,) the probe's validation error after each finished epoch."""
    finished_count: Tensor
    teacher_auc: Tensor
    is_leaking: Tensor

    def __init__(
        self,
        learner: Learner[Any],
        training: TrainingSet,
        validation: TrainingSet,
        max_epochs: int,
        *,
        limits_leakage: bool,
    ) -> None:
        super().__init__()
        self._limits_leakage = limits_leakage
        self._score_encoder = partial(
            score_encoder,
            training=training,
            validation=validation,
            group_size=learner.lesson.group_size,
            batch_size=learner.settings.batch_size,
        )
        self._live_tensors = list(learner.state_dict().values())
        for index, tensor in enumerate(self._live_tensors):
            self.register_buffer(f"best_{index}", tensor.clone())
        self.register_buffer("errors", torch.zeros(max_epochs, device=learner.student.device))
        self.register_buffer("finished_count", self.errors.new_zeros((), dtype=torch.int64))
        self.register_buffer("teacher_auc", self.errors.new_zeros(()))
        self.register_buffer("is_leaking", self.errors.new_zeros((), dtype=torch.bool))
        learner.add_module("early_stopping", self)

    def record_epoch(self, learner: Learner[Any], reporter: ProgressReporter) -> None:
        """Score the student, and keep the learner's state if it is the best so far."""
        scores = self._score_encoder(learner.student, reporter=reporter)
        is_first = not self.finished_count
        if self._limits_leakage:
            if is_first:
                teacher_scores = self._score_encoder(
                    learner.lesson.teacher, reporter=reporter, is_teacher=True
                )
                self.teacher_auc.fill_(teacher_scores.membership_auc)
            gain = scores.membership_auc - float(self.teacher_auc)
            self.is_leaking.fill_(gain > _MAX_MEMBERSHIP_AUC_GAIN)
        self.errors[int(self.finished_count)] = scores.error
        self.finished_count += 1
        if is_first or not (self.is_leaking or self._list_stale_counts()[-1]):
            for index, tensor in enumerate(self._live_tensors):
                self.get_buffer(f"best_{index}").copy_(tensor)

    def restore_best_state(self) -> None:
        for index, tensor in enumerate(self._live_tensors):
            tensor.copy_(self.get_buffer(f"best_{index}"))

    def should_stop(self) -> bool:
        return bool(self.is_leaking) or _STOP_EPOCHS in self._list_stale_counts()

    def compute_rate_factor(self) -> float:
        counts = self._list_stale_counts()
        return _DECAY_FACTOR ** sum(count > 0 and count % _DECAY_EPOCHS == 0 for count in counts)

    def _list_stale_counts(self) -> list[int]:
        """For each finished epoch, count the epochs since the last improvement."""
        counts: list[int] = []
        best_error = torch.inf
        for error in self.errors[: int(self.finished_count)].tolist():
            is_better = error < (1 - _MIN_RELATIVE_IMPROVEMENT) * best_error or not counts
            best_error = error if is_better else best_error
            counts.append(0 if is_better else counts[-1] + 1)
        return counts
