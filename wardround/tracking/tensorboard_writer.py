"""Write metrics as TensorBoard event files."""

from pathlib import Path

from tensorboardX import SummaryWriter  # type: ignore[import-untyped]

from wardround.tracking.series import collect_scalars, get_run_id
from wardround_server.reporting.results import Results


def write_results(destination: str, run_name: str, results: Results) -> None:
    """Add one event file per new task to this run's subdirectory of `destination`."""
    directory = Path(destination, f"{run_name}-{get_run_id(results)}").expanduser().absolute()
    for task_number, task in enumerate(results.tasks, 1):
        suffix = f".task-{task_number:04}"
        if not any(directory.glob(f"*{suffix}")):
            with SummaryWriter(str(directory), filename_suffix=suffix) as writer:
                for name, value in collect_scalars(task).items():
                    writer.add_scalar(name, value, task_number)
