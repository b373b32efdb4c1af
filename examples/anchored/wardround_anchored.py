"""A method in a package of its own: learn the labels while the weights stay near the teacher's."""

from pydantic import Field
from torch import Tensor, nn

from wardround_client.learning import Batch, Learner, Lesson, Method, TrainingSettings
from wardround_common.encoder import embedding_of


class Settings(TrainingSettings):
    anchor_weight: float = Field(0.01, ge=0)


class Anchored(Learner[Settings]):
    def __init__(self, settings: Settings, lesson: Lesson) -> None:
        super().__init__(settings, lesson)
        width, device = self.student.spec.embedding_width, lesson.counts.device
        self.classifier = nn.Linear(width, lesson.class_count, device=device)
        self.optimizers = [self.optimizer_for(self.parameters())]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.classifier(embedding_of(self.student(batch.images)))
        pairs = zip(self.student.parameters(), self.lesson.teacher.parameters(), strict=True)
        distance = sum((ours - theirs).square().sum() for ours, theirs in pairs)
        return {
            "labels": nn.functional.cross_entropy(logits, batch.labels),
            "anchor": self.settings.anchor_weight * distance,
        }


METHOD = Method(Settings, Anchored)
