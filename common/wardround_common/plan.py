"""The plan: the sequence of tasks, each a site and its classes, and the training options."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, ValidationInfo, field_validator

from wardround_common.errors import ConfigError, format_list, format_validation_error
from wardround_common.io.toml_io import read_toml
from wardround_common.names import MAX_CLASSES, normalize_name
from wardround_common.plan_options import MAX_TASKS, Options
from wardround_common.task import Task
from wardround_common.task_types import ABSENT_SUFFIX, TASK_TYPES

_DERIVED = "derived"
"""The validation context of a plan that the program made from a user's."""


class Plan(Options):
    """The options and the ordered tasks of a run."""

    tasks: tuple[Task, ...] = Field(alias="task", min_length=1, max_length=MAX_TASKS)

    # A field validator, so that its problems are reported together with those of the options.
    @field_validator("tasks")
    @classmethod
    def _check_tasks(cls, tasks: tuple[Task, ...], info: ValidationInfo) -> tuple[Task, ...]:
        problems = list(_iter_ambiguous_names(tasks))
        if info.context != _DERIVED and {"classes", "drop_classes"} <= info.data.keys():
            problems += _iter_class_problems(tasks, info.data["classes"], info.data["drop_classes"])
        if problems:
            raise ValueError(format_list(list(dict.fromkeys(problems)), separator=".\ntask: "))
        return tasks

    @cached_property
    def _labels(self) -> dict[str, tuple[int, str]]:
        """Map each normalized label to its class index and its first spelling."""
        labels: dict[str, tuple[int, str]] = {}
        for task in self.tasks:
            for label in map(task.qualify_class_name, task.classes):
                labels.setdefault(normalize_name(label), (len(labels), label))
        return labels

    @property
    def sites(self) -> list[str]:
        """The site names, in order of first task."""
        return list(dict.fromkeys(task.site for task in self.tasks))

    def with_tasks(self, tasks: Sequence[Task | Mapping[str, Any]]) -> "Plan":
        """Return a validated copy of the plan with `tasks` replaced."""
        return _validate_plan({**self.model_dump(exclude={"tasks"}), "task": tasks}, _DERIVED)

    def expand_labels(self) -> "Plan":
        """Return the plan that the coordinator runs, with each label replaced by its classes.

        Raises:
            ConfigError: A finding's name is reserved, or too long to take the suffix.
        """
        if self.task_type == "single-label":
            return self
        expand = TASK_TYPES[self.task_type].list_classes
        for name in (*self.classes, *(name for task in self.tasks for name in task.classes)):
            if normalize_name(name).endswith(ABSENT_SUFFIX):
                raise ConfigError(f"A finding's name cannot end with{ABSENT_SUFFIX}, got {name!r}.")
        update = {"classes": expand(self.classes), "drop_classes": expand(self.drop_classes)}
        tasks = [{**dict(task), "classes": expand(task.classes)} for task in self.tasks]
        return self.model_copy(update=update).with_tasks(tasks)

    def get_class_index(self, task: Task, name: str) -> int:
        """Return the row of the head for the class `name` of `task`."""
        return self._labels[task.get_class_key(name)][0]

    def list_classes(self, task_count: int) -> list[str]:
        """List the labels of the first `task_count` tasks, each in its first spelling."""
        tasks = self.tasks[:task_count]
        class_count = len({task.get_class_key(name) for task in tasks for name in task.classes})
        return [label for _, label in self._labels.values()][:class_count]


def _iter_ambiguous_names(tasks: Sequence[Task]) -> Iterator[str]:
    sites: dict[str, str] = {}
    keys: dict[tuple[str, str], str] = {}
    for task in tasks:
        if (other := sites.setdefault(task.site.casefold(), task.site)) != task.site:
            yield (
                f"the site names {other!r} and {task.site!r} differ only in letter case. "
                "Use one spelling"
            )
        for name in task.classes:
            key = task.get_class_key(name)
            if keys.setdefault((task.site, normalize_name(name)), key) != key:
                yield (
                    f"site {task.site!r} has the class {name!r} in two domains. "
                    "Rename one, or use a separate site for each domain"
                )
    if (class_count := len(set(keys.values()))) > MAX_CLASSES:
        yield f"expected at most {MAX_CLASSES} classes, got {class_count}"


def _iter_class_problems(
    tasks: Sequence[Task], classes: Sequence[str], drop_classes: Sequence[str]
) -> Iterator[str]:
    for task in tasks:
        if not (task.classes or classes):
            yield f"a task at {task.site!r} has no classes. List them there, or at the plan's top"
        if task.deferred_classes:
            yield f"a task at {task.site!r} sets deferred_classes. List them in classes instead"
        if task.lap > 1:
            yield f"a task at {task.site!r} sets lap. Set laps at the plan's top instead"
    keys = {task.get_class_key(name) for task in tasks for name in task.classes or classes}
    for label in drop_classes:
        if normalize_name(label) not in keys:
            yield f"no task has {label!r}, which drop_classes names. Check its spelling"


def has_one_site_per_class(tasks: Sequence[Task]) -> bool:
    """Return whether several sites train and share no class, which confounds site and class."""
    pairs = {
        (task.get_class_key(name), task.site)
        for task in tasks
        if not task.evaluate_only
        for name in task.classes
    }
    return len({site for _, site in pairs}) > 1 and len(dict(pairs)) == len(pairs)


def read_plan_file(path: Path) -> dict[str, Any]:
    """Read the keys of a plan file without validating them. Resolve `weights` against it."""
    keys = read_toml(path, "plan")
    if isinstance(keys.get("weights"), str):
        keys["weights"] = str(path.absolute().parent / Path(keys["weights"]).expanduser())
    return keys


def make_plan(keys: Mapping[str, Any]) -> Plan:
    """Validate `keys` as a plan.

    Raises:
        ConfigError: A key is unknown, missing or invalid.
    """
    return _validate_plan(keys, context=None)


def _validate_plan(keys: Mapping[str, Any], context: str | None) -> Plan:
    try:
        return Plan.model_validate(keys, context=context)
    except ValidationError as error:
        raise ConfigError(
            f"The plan is not valid. {format_validation_error(error, Plan)}"
        ) from error
