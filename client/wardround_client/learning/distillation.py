"""The settings and the feature loss that both distillation methods share."""

from pydantic import Field
from torch import Tensor

from wardround_client.learning import losses
from wardround_client.learning.method import TrainingSettings
from wardround_client.learning.task_context import Batch, Lesson
from wardround_common.encoder import extract_features


class DistillationSettings(TrainingSettings):
    student_share: float = Field(0.75, gt=0, le=1)
    feature_weight: float = Field(0.1, ge=0)
    """Weight of the loss between augmented-image student and original-image teacher features."""
    turns: bool = True
    """Whether rotation prediction replaces the method's loss while the teacher is random."""

    def compute_feature_term(
        self, maps: list[Tensor], batch: Batch, lesson: Lesson
    ) -> dict[str, Tensor]:
        """Return the weighted `feature` term, unless its weight is 0 or the teacher is random."""
        if not self.feature_weight or lesson.teacher_is_random:
            return {}
        loss = losses.compute_feature_loss(
            extract_features(maps), batch.teacher_features, lesson.scale
        )
        return {"feature": self.feature_weight * loss}
