"""Later laps. Each repetition of a task is a task of its own in the ledger, with `lap` above 1."""

from collections import Counter
from collections.abc import Sequence

from wardround_common.errors import ConfigError
from wardround_common.plan_options import FEDAVG, MAX_TASKS
from wardround_common.task import Task
from wardround_server.aggregation.data_inventory import DataInventory


def list_pending_repeats(inventory: DataInventory, tasks: Sequence[Task]) -> list[Task]:
    """List the repetitions that follow `tasks`, the committed ones and the rest of the first lap.

    Raises:
        ConfigError: The run would have more than MAX_TASKS tasks.
    """
    lap_count = inventory.plan.laps or 1
    if lap_count == 1 or not inventory.method.trains or inventory.plan.method == FEDAVG:
        return []
    inventory = inventory.with_plan(inventory.plan.with_tasks(tasks))
    repeatable = [t for t in tasks if t.lap == 1 and inventory.get_training_cohorts([t])]
    committed_counts, repeats = Counter(tasks), []
    for lap in range(2, lap_count + 1):
        for task in repeatable:
            repeat = task.model_copy(update={"lap": lap})
            committed_counts[repeat] -= 1
            if committed_counts[repeat] < 0:
                repeats.append(repeat)
        if len(tasks) + len(repeats) > MAX_TASKS:
            raise ConfigError(
                f"laps = {lap_count} of {len(repeatable)} training tasks exceeds the limit of "
                f"{MAX_TASKS} tasks in a run. Set laps to at most {lap - 1}."
            )
    return repeats


def is_scored(tasks: Sequence[Task], number: int, evaluate: str) -> bool:
    """Whether task `number` is scored on test images. In a later lap, only its last task is."""
    if number == len(tasks):
        return True
    lap = tasks[number - 1].lap
    return evaluate == "each" and (lap == 1 or tasks[number].lap != lap)
