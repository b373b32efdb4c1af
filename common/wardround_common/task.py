"""One step of a plan."""

from pydantic import ConfigDict, Field

from wardround_common.names import ClassNames, Name, SiteName, normalize_name
from wardround_common.records import Record
from wardround_common.task_types import TASK_TYPES, TaskTypeName


class Task(Record):
    """One step of the plan: a site and the classes on which it trains."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    site: SiteName
    classes: ClassNames = ()
    """Omitted in a plan, they are those of the plan's `classes` that the site has."""
    domain: Name | None = None
    """A namespace that separates these classes from same-named classes of another modality."""
    evaluate_only: bool = False
    """Whether the site only evaluates the model on these classes, without training."""
    deferred_classes: ClassNames = ()
    """Set by the coordinator: classes that the site has but cannot supply, and that the model
    lacked at this task. The site is evaluated on each once another site has supplied it."""
    lap: int = Field(1, ge=1, exclude_if=lambda lap: lap == 1)
    """Set by the coordinator. Above 1, the task repeats one of the first lap."""

    @property
    def all_classes(self) -> tuple[str, ...]:
        return self.classes + self.deferred_classes

    def collapse_classes(self, task_type: TaskTypeName) -> "Task":
        """Return the task with labels in place of classes, as its user wrote it."""
        list_labels = TASK_TYPES[task_type].list_labels
        fields = ("classes", "deferred_classes")
        return self.model_copy(update={name: list_labels(getattr(self, name)) for name in fields})

    def get_class_key(self, name: str) -> str:
        """Return what identifies the site's class `name` across sites."""
        return normalize_name(self.qualify_class_name(name))

    def qualify_class_name(self, name: str) -> str:
        """Return the model's label for the site's class `name`: `domain:name` or `name`."""
        return f"{self.domain}:{name}" if self.domain else name
