"""A plan's keys, apart from its tasks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from wardround_common.case_layout import CaseLayout
from wardround_common.names import ClassNames, Name, normalize_name
from wardround_common.preprocessing import Preprocessing
from wardround_common.records import AnyCase
from wardround_common.task import Task
from wardround_common.task_types import OptionalTaskType

MAX_TASKS = 1000

POOLED = "pooled"
"""The method whose first task has every site's training images. Later tasks only evaluate."""
FROZEN = "frozen"
FEDAVG = "fedavg"
DEFAULT_BACKBONE = "convnext_tiny.fb_in22k"
LIGHT_BACKBONE = "resnet18.tv_in1k"

HeadKind = Literal["lda", "ncm", "softmax"]


def _normalize_backbone(name: str) -> str:
    # A hub repository keeps its letter case, on which its revisions depend.
    prefix, separator, repository = name.strip().partition(":")
    return prefix.lower() + separator + repository


ImageSize = Annotated[int, Field(ge=32, le=1024)]
Epsilon = Annotated[float, Field(ge=0.1, le=100)]


class Options(CaseLayout):
    """All plan keys except the tasks. None selects a default from the method or the data."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    task_type: OptionalTaskType = "single-label"
    """With multi-label, every list of classes names findings, of which a case may have several."""
    classes: ClassNames = ()
    """The classes of the study, for the tasks that list none."""
    drop_classes: ClassNames = ()
    """Labels to leave out of every pending task, and out of the model from the next task on."""
    task_order: Annotated[Literal["plan", "auto"], AnyCase] = "plan"
    """Whether the tasks run as listed, or in an order that the coordinator chooses."""
    method: Annotated[str, AnyCase] = "mutual-distillation"
    backbone: Annotated[str, AfterValidator(_normalize_backbone)] | None = None
    """A timm model name, or hf-hub:OWNER/NAME."""
    pretrained: bool = True
    weights: Path | None = None
    """A local safetensors file of the backbone, used instead of the model hub."""
    image_size: ImageSize | None = None
    preprocessing: Preprocessing = Field(Preprocessing(), validate_default=True)
    epochs: int | None = Field(None, ge=1, le=10_000)
    laps: int | None = Field(None, ge=1, le=MAX_TASKS, exclude_if=lambda laps: laps is None)
    """How many times each task trains. For `fedavg`, the number of rounds."""
    time_budget_minutes: float | None = Field(
        None, gt=0, le=1e6, exclude_if=lambda minutes: minutes is None
    )
    """The compute time to which the default `image_size` and `epochs` are fitted."""
    seed: int = Field(0, ge=0, lt=2**63)
    head: Annotated[HeadKind, AnyCase] | None = None
    refresh: bool | None = None
    """Whether earlier sites recompute their training features with each student."""
    gate: bool | None = None
    """Whether a student is accepted only if it outperforms its teacher on validation data."""
    evaluate: Annotated[Literal["each", "last"], AnyCase] = "each"
    """Whether the model is evaluated after each task or only after the last."""
    target_sensitivity: dict[Name, Annotated[float, Field(gt=0, le=1)]] = Field(
        default_factory=dict
    )
    """The sensitivity that each named class's operating point must reach on validation data."""
    ordinal: bool = False
    """Whether the classes are ordered grades."""
    subgroups: tuple[Name, ...] | dict[Name, tuple[StrictFloat, ...] | tuple[Name, ...]] = ()
    """Metadata columns by which results are broken down: names, or each name's values or numeric
    band edges. For sex and age, an empty list selects the built-in groups."""
    epsilon: Epsilon | None = None
    """Turns on differential privacy: the most that a site may have spent over all its runs."""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """The method-specific settings, which each site validates."""
    simulation: dict[str, JsonValue] = Field(default_factory=dict)
    """Reader options for a simulation. Never sent to sites, which use their site.toml."""
    synthetic: bool = False
    """Marks the model and all results as derived from generated images."""

    @model_validator(mode="before")
    @classmethod
    def _default_private_method(cls, keys: Any) -> Any:
        is_private = isinstance(keys, Mapping) and keys.get("epsilon") is not None
        return {"method": FROZEN, **keys} if is_private else keys

    @model_validator(mode="after")
    def _check_private_options(self) -> Self:
        required = {"method": FROZEN, "head": "lda", "refresh": False, "gate": False}
        for key, expected in required.items() if self.epsilon else ():
            if (value := getattr(self, key)) not in (None, expected):
                raise ValueError(
                    f"epsilon needs {key} = {json.dumps(expected)}, got {json.dumps(value)}. "
                    f"Remove {key}"
                )
        for key in ("target_sensitivity", "subgroups"):
            if self.epsilon and getattr(self, key):
                raise ValueError(f"{key} needs exact counts, which epsilon forbids. Remove {key}")
        return self

    @model_validator(mode="after")
    def _check_multi_label_options(self) -> Self:
        for key in ("epsilon", "ordinal") if self.task_type == "multi-label" else ():
            if getattr(self, key):
                raise ValueError(f'{key} needs task_type = "single-label". Remove {key}')
        return self

    @field_validator("preprocessing")
    @classmethod
    def _copy_case_layout(cls, table: Preprocessing, info: ValidationInfo) -> Preprocessing:
        return table.with_layout(info.data)

    @field_validator("weights")
    @classmethod
    def _check_initial_weights(cls, weights: Path | None, info: ValidationInfo) -> Path | None:
        if weights and not info.data.get("pretrained", True):
            raise ValueError("set either weights or pretrained = false, not both")
        return weights

    def is_dropped(self, label: str) -> bool:
        return normalize_name(label) in map(normalize_name, self.drop_classes)

    def remove_dropped_classes(self, task: Task) -> Task:
        update = {
            field: tuple(
                name for name in names if not self.is_dropped(task.qualify_class_name(name))
            )
            for field, names in (
                ("classes", task.classes),
                ("deferred_classes", task.deferred_classes),
            )
        }
        return task.model_copy(update=update)

    def list_candidate_classes(self, task: Task) -> tuple[str, ...]:
        """List the classes that the pending `task` takes, if its site has them."""
        filled = task.model_copy(update={"classes": task.classes or self.classes})
        return self.remove_dropped_classes(filled).classes
