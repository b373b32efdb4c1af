"""The training loop and the plug-in API. A method in another package imports these names."""

from wardround_client.learning.method import Learner, Method, TrainingSettings
from wardround_client.learning.task_context import Batch, Lesson

__all__ = ["Batch", "Learner", "Lesson", "Method", "TrainingSettings"]
