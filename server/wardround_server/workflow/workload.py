"""An estimate of a plan's compute time, from image counts and the sites' training throughput."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from wardround_common.plan_options import POOLED
from wardround_common.protocol.inventory import ClassRef, Cohort
from wardround_common.protocol.training import PROBE_IMAGE_COUNT
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.schema import Settings
from wardround_server.workflow import defaults

# A forward pass is a third of a training step's operations.
_EMBEDDING_COST = 1 / 3


class TaskLoad(NamedTuple):
    site: str
    image_count: int
    epochs: int
    """Without early stopping."""
    probe_count: int
    """The images embedded after each epoch. 0 if the task cannot stop early."""
    embedded_counts: Mapping[str, int]
    """By site: the images that are embedded with the task's student."""

    def count_training_cost(self, max_epochs: int) -> float:
        """Return the cost at the task's site, with the teacher's pass, in training images."""
        cost = self.epochs * float(self.image_count)
        if self.probe_count and (limit := defaults.select_epoch_limit(self.epochs, max_epochs)):
            cost = limit * (self.image_count + _EMBEDDING_COST * self.probe_count)
        return cost + _EMBEDDING_COST * self.image_count


@dataclass(frozen=True)
class Workload:
    """The tasks as the default method runs them, so that every method gets one image size."""

    tasks: tuple[TaskLoad, ...]
    combine_sites: Callable[[Iterable[float]], float]
    """Combines the times of sites that work at once: `max`, or `sum` if they share a machine."""

    @classmethod
    def from_inventory(
        cls, inventory: DataInventory, settings: Settings, *, is_deployment: bool
    ) -> Self:
        plan = inventory.plan
        tasks = list(plan.tasks)
        if plan.method == POOLED:
            tasks = [task.model_copy(update={"evaluate_only": False}) for task in tasks[1:]]
        cohorts = [item for t in tasks for item in inventory.get_training_cohorts([t]).items()]
        loads: list[TaskLoad] = []
        site_refs: dict[str, dict[int, ClassRef]] = defaultdict(dict)
        embedded_counts: dict[str, int] = {}
        for site, cohort in cohorts:
            if plan.refresh is False:
                site_refs.clear()
                embedded_counts = {}
            site_refs[site] |= {ref.index: ref for ref in cohort}
            site_counts = _count_splits(inventory, site, tuple(site_refs[site].values()), settings)
            embedded_counts = embedded_counts | {site: sum(site_counts)}
            image_count, validation_count, _ = _count_splits(inventory, site, cohort, settings)
            epochs = settings.epochs or defaults.select_epoch_count(
                image_count, from_scratch=not (settings.pretrained or loads)
            )
            probe_count = sum(min(n, PROBE_IMAGE_COUNT) for n in (image_count, validation_count))
            probe_count *= defaults.can_stop_early(inventory, site, cohort)
            loads.append(TaskLoad(site, image_count, epochs, probe_count, embedded_counts))
        return cls(tuple(loads), max if is_deployment else sum)

    @property
    def sites(self) -> list[str]:
        return list(dict.fromkeys(task.site for task in self.tasks))

    def estimate_tasks_s(self, rates: Mapping[str, float], max_epochs: int = 0) -> float:
        """Estimate the tasks' time, for `rates` in training images per second by site."""
        return sum(
            task.count_training_cost(max_epochs) / rates[task.site]
            + self._estimate_embedding_s(task, rates)
            for task in self.tasks
        )

    def estimate_rounds_s(self, rates: Mapping[str, float], epoch_count: int) -> float:
        """Estimate the time of `fedavg`, for `epoch_count` epochs over all its rounds."""
        site_times = dict.fromkeys(self.sites, 0.0)
        for task in self.tasks:
            site_times[task.site] += epoch_count * task.image_count / rates[task.site]
        final_s = self._estimate_embedding_s(self.tasks[-1], rates)
        return self.combine_sites(site_times.values()) + final_s

    def _estimate_embedding_s(self, task: TaskLoad, rates: Mapping[str, float]) -> float:
        times = (count / rates[site] for site, count in task.embedded_counts.items())
        return _EMBEDDING_COST * self.combine_sites(times)


def _count_splits(
    inventory: DataInventory, site: str, cohort: Cohort, settings: Settings
) -> list[int]:
    """Count the train, val and test images. Classes that overlap do so equally in each split."""
    items = [inventory.get_class_inventory(site, ref.name) for ref in cohort]
    totals = [sum(getattr(item, split) for item in items) for split in ("train", "val", "test")]
    image_count = defaults.count_images(inventory, site, cohort, settings.preprocessing)
    return [total * image_count // totals[0] for total in totals]
