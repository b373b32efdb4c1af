"""The plug-in interface. Each module in `methods` defines one Method, named `METHOD`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from wardround_client.learning.task_context import Batch, Lesson
from wardround_common.models.backbone import is_transformer
from wardround_common.models.head import Head
from wardround_common.plan_options import HeadKind
from wardround_common.records import AnyCase, Record

# At a convolutional network's rate, Adam destroys a pretrained transformer's features.
_TRANSFORMER_RATE_FACTOR = 0.3
# A triplet needs three cases, and a batch may be one case smaller than `batch_size`.
_MIN_BAGS_PER_BATCH = 4


class TrainingSettings(Record):
    """The plan's [settings] keys for every method that trains. Subclass it to add keys."""

    batch_size: int = Field(32, ge=2, le=4096)
    optimizer: Annotated[Literal["adam", "adadelta"], AnyCase] = "adam"
    learning_rate: float | None = Field(None, gt=0)
    """The student's peak learning rate. Default: `Learner.select_learning_rate`."""
    schedule: Annotated[Literal["cosine", "constant"], AnyCase] = "cosine"
    """`cosine` is a short linear warm-up and a cosine decay to zero."""
    weight_decay: float = Field(0, ge=0)
    augment: bool = True
    """Apply small random rotations, shifts, zooms and contrast changes, but no flips."""
    freeze_batch_norm: bool = True
    """Keep the teacher's batch norm statistics, which one site's few classes would skew."""
    freeze_depthwise: bool = True
    """Keep the teacher's depthwise filters, which have few parameters and slow gradients."""
    student_share: float = Field(1, gt=0, le=1)
    """The weights sent are `student_share * student + (1 - student_share) * teacher`."""


S = TypeVar("S", bound=TrainingSettings)


class Learner(nn.Module, ABC, Generic[S]):
    """The training state of one task. Its parameters, buffers and optimizers are checkpointed.

    A subclass calls `super().__init__`, sets `optimizers` and implements `forward`. With a random
    teacher, no layer is frozen and `student_share` is ignored.

    Args:
        settings: The plan's validated [settings].
        lesson: The task's teacher and class statistics.

    Attributes:
        settings: The given settings, with `batch_size` converted from images to cases.
        student: The encoder being trained, initially a copy of `lesson.teacher`.
    """

    optimizers: list[torch.optim.Optimizer]
    """The training loop schedules and steps the first. A learner steps any others itself."""
    is_replayable = False
    """Whether `forward` may be captured as a CUDA graph. It must then launch the same kernels on
    every call, transfer nothing to or from the host, and update its state in place."""
    default_rates = (1e-4, 1e-3)
    """The peak learning rates from a trained convolutional teacher, and from a random teacher."""

    def __init__(self, settings: S, lesson: Lesson) -> None:
        super().__init__()
        case_count = round(settings.batch_size / lesson.mean_bag_size)
        case_count = max(case_count, min(settings.batch_size, _MIN_BAGS_PER_BATCH))
        self.settings = settings.model_copy(update={"batch_size": case_count})
        self.lesson = lesson
        self.student = copy.deepcopy(lesson.teacher).requires_grad_()
        self.student.train(lesson.teacher_is_random or not settings.freeze_batch_norm)
        if settings.freeze_depthwise and not lesson.teacher_is_random:
            for layer in self.student.modules():
                if isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.in_channels:
                    layer.requires_grad_(False)

    def select_learning_rate(self) -> float:
        """Return `settings.learning_rate`, or else the default for the teacher's architecture."""
        trained_rate, random_rate = self.default_rates
        if is_transformer(self.student):
            trained_rate *= _TRANSFORMER_RATE_FACTOR
        default_rate = random_rate if self.lesson.teacher_is_random else trained_rate
        return self.settings.learning_rate or default_rate

    def optimizer_for(
        self, parameters: Iterable[Tensor], rate: float | None = None
    ) -> torch.optim.Optimizer:
        """Create the optimizer that `settings.optimizer` names.

        Args:
            parameters: The parameters to optimize. Frozen ones are skipped.
            rate: The peak learning rate. Defaults to `select_learning_rate()`.

        Returns:
            An optimizer for the `optimizers` list.
        """
        settings, trainable = self.settings, [p for p in parameters if p.requires_grad]
        rate = rate or self.select_learning_rate()
        if settings.optimizer == "adadelta":
            return torch.optim.Adadelta(trainable, rate, 0.95, weight_decay=settings.weight_decay)
        return torch.optim.Adam(trainable, rate, weight_decay=settings.weight_decay, fused=True)

    def begin_step(self, step: int) -> None:
        """Run before each step, outside any CUDA graph. Does nothing by default.

        Args:
            step: The step's index within the epoch.
        """

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the loss terms. The training loop minimizes their sum.

        Args:
            batch: The step's images, or a micro-batch of them if the device ran out of memory.

        Returns:
            Weighted scalar tensors, keyed by the names under which the loss curve shows them.
        """

    @torch.no_grad()
    def finish(self) -> None:
        """Set the weights to `student_share * student + (1 - student_share) * teacher`."""
        if self.settings.student_share < 1 and not self.lesson.teacher_is_random:
            teacher_state = self.lesson.teacher.state_dict()
            for name, tensor in self.student.state_dict().items():
                if tensor.is_floating_point():
                    tensor.lerp_(teacher_state[name], 1 - self.settings.student_share)

    def build_head(self) -> Head | None:
        """Export the classifier trained with the student. Override it if `has_classifier` is set.

        Returns:
            A head with weight (classes, embedding width) and bias (classes,), or None.
        """
        return None


@dataclass(frozen=True)
class Method:
    """A continual learning method: the target of a `wardround.methods` entry point."""

    settings: type[Record]
    """The model that validates the plan's [settings]."""
    learner: Callable[[Any, Lesson], Learner[Any]] | None
    """Creates a learner from the settings and the lesson. None for a method that trains nothing."""
    has_classifier: bool = False
    """Whether the learner implements `build_head`, which `head = "softmax"` requires."""
    needs_features: bool = False
    """Whether the learner reads `Batch.teacher_features`, `Lesson.scale` or `local_means`."""
    needs_means: bool = False
    """Like `needs_features`, and the learner also reads the old classes' `Lesson.means`."""
    head: HeadKind = "lda"
    """The default of the plan's `head`."""
    refresh: bool = True
    """The default of the plan's `refresh`."""
    gate: bool = True
    """The default of the plan's `gate`."""
    is_multi_label: bool = False
    """Whether the learner also accepts the `Batch.labels` of a multi-label task."""
