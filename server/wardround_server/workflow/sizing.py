"""Fit the image size, then the epochs, to a time budget and the sites' measured throughput."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

from wardround_common.plan_options import FEDAVG, POOLED
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.schema import Settings, Throughput
from wardround_server.workflow import defaults
from wardround_server.workflow.workload import Workload

_CPU_BUDGET_MINUTES, _GPU_BUDGET_MINUTES = 30, 15
# Upsampling helps up to this size, since a backbone's last map is a 32nd of the side.
_UPSAMPLED_SIZE_PX = 96
# The default budget never reduces an image below this size or its own, whichever is less.
_PROTECTED_SIZE_PX = 128
_REDUCED_SIZE_PX = 48
_MAX_EPOCHS, _POOLED_MAX_EPOCHS = 30, 100
_DEFAULT_ROUND_COUNT = 10
_GPU_AUGMENTATION_STRENGTH = 2


@dataclass(frozen=True)
class RunSizer:
    """Resolves the sizes of a new run. Those in `settings` are placeholders, unless explicit."""

    inventory: DataInventory
    settings: Settings
    is_deployment: bool

    @cached_property
    def workload(self) -> Workload:
        return Workload.from_inventory(
            self.inventory, self.settings, is_deployment=self.is_deployment
        )

    @property
    def needs_throughput(self) -> bool:
        plan = self.inventory.plan
        if plan.epsilon or not self.workload.tasks:
            return False
        return not plan.image_size or self._is_duration_fitted

    def select_unmeasured_settings(self) -> Settings:
        """Return the settings of a run that no budget limits or extends."""
        plan, settings = self.inventory.plan, self.settings
        size = plan.image_size or self._list_image_sizes()[0]
        update = {
            "image_size": size,
            "rounds": (plan.laps or _DEFAULT_ROUND_COUNT) if plan.method == FEDAVG else None,
            "max_epochs": _POOLED_MAX_EPOCHS if plan.method == POOLED and not plan.epochs else None,
            "augmentation_strength": _GPU_AUGMENTATION_STRENGTH if self._has_only_gpus else 1,
        }
        return settings.model_copy(update=update)

    def fit_settings(self, throughput: Mapping[str, Throughput]) -> Settings:
        """Return the largest image size that fits the budget, then the most epochs or rounds."""
        plan, settings = self.inventory.plan, self.select_unmeasured_settings()
        default_minutes = _GPU_BUDGET_MINUTES if self._has_only_gpus else _CPU_BUDGET_MINUTES
        minutes = plan.time_budget_minutes or default_minutes

        def select_value(base: Settings, key: str, values: Sequence[int | None]) -> int | None:
            """Return the first of `values` that fits the budget, or else the last."""
            for value in values:
                if (
                    self.estimate_minutes(base.model_copy(update={key: value}), throughput)
                    <= minutes
                ):
                    return value
            return values[-1]

        update: dict[str, object] = {"time_budget_minutes": minutes}
        if not plan.image_size:
            rounds = settings.rounds if plan.laps else None
            shortest = settings.model_copy(update={"max_epochs": None, "rounds": rounds})
            update["image_size"] = select_value(shortest, "image_size", self._list_image_sizes())
        settings = settings.model_copy(update=update)
        if self._is_duration_fitted and settings.rounds:
            update["rounds"] = select_value(settings, "rounds", range(settings.rounds, 0, -1))
        elif self._is_duration_fitted:
            lowest = min(task.epochs for task in self.workload.tasks if task.probe_count)
            limits = range(_MAX_EPOCHS, lowest - 1, -1)
            update["max_epochs"] = select_value(settings, "max_epochs", limits)
        return settings.model_copy(update=update)

    def describe_fit(self, settings: Settings, throughput: Mapping[str, Throughput]) -> str:
        rate = min(item.images_per_second for item in throughput.values())
        text = (
            f"The slowest site trains on at least {rate:g} images a second at 224 px. For "
            f"{settings.time_budget_minutes:g} minutes, the run gets {settings.image_size} px"
        )
        if settings.method == POOLED:
            return f"{text}. Pooled training is not limited by the budget."
        if settings.max_epochs:
            text += f" and up to {settings.max_epochs} epochs a task"
        elif settings.rounds:
            text += f" and laps = {settings.rounds}"
        minutes = self.estimate_minutes(settings, throughput)
        if self.inventory.method.trains and minutes > (settings.time_budget_minutes or 0):
            return (
                f"{text}, but may take {math.ceil(minutes)} minutes. To shorten it, lower "
                "image_size, epochs or laps, or choose a lighter backbone."
            )
        return f"{text}."

    def estimate_minutes(self, settings: Settings, throughput: Mapping[str, Throughput]) -> float:
        scale = (defaults.MAX_SIZE_PX / settings.image_size) ** 2
        rates = {site: scale * item.images_per_second for site, item in throughput.items()}
        if settings.rounds:
            epoch_count = settings.rounds * (settings.epochs or 1)
            return self.workload.estimate_rounds_s(rates, epoch_count) / 60
        return self.workload.estimate_tasks_s(rates, settings.max_epochs or 0) / 60

    @property
    def _has_only_gpus(self) -> bool:
        return all(reply.device == "cuda" for reply in self.inventory.internal_replies)

    @property
    def _is_duration_fitted(self) -> bool:
        """Whether the budget decides the epochs, or the rounds of fedavg."""
        plan = self.inventory.plan
        is_demonstration = plan.synthetic and not plan.time_budget_minutes
        if plan.epochs or is_demonstration or plan.method == POOLED:
            return False
        if plan.method == FEDAVG:
            return not plan.laps
        return self.inventory.method.trains and any(t.probe_count for t in self.workload.tasks)

    def _list_image_sizes(self) -> list[int]:
        """List the default image sizes that the data allows, largest first."""
        plan = self.inventory.plan
        if plan.epsilon:
            return [defaults.select_private_image_size(self.inventory, self.settings.preprocessing)]
        side = median_low(
            [item.side_px for item in defaults.list_geometries(self.inventory)] or [0]
        )
        largest = defaults.MAX_SIZE_PX if self._has_only_gpus else max(side, _UPSAMPLED_SIZE_PX)
        smallest = 0 if plan.time_budget_minutes else min(side, _PROTECTED_SIZE_PX)
        start, end = map(defaults.round_size_down, (largest, smallest))
        sizes = list(range(start, end - 1, -defaults.SIZE_STEP_PX))
        # Another backbone may be light enough as it is, or need a side that 32 divides.
        is_default_backbone = plan.pretrained and not plan.backbone
        return sizes + [_REDUCED_SIZE_PX] * (is_default_backbone and side <= _REDUCED_SIZE_PX)
