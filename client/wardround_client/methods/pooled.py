"""Upper-bound baseline, for simulation only: joint training on all data at one site."""

from dataclasses import replace

from pydantic import Field

from wardround_client.methods import mutual_distillation


class Settings(mutual_distillation.Settings):
    """The default method's label losses, without distillation or weight interpolation."""

    freeze_batch_norm: bool = False
    student_share: float = Field(1, gt=0, le=1)
    feature_weight: float = Field(0, ge=0)
    turns: bool = False


METHOD = replace(mutual_distillation.METHOD, settings=Settings, gate=False)
