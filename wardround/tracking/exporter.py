"""`log_metrics`: read a run's results from its ledger, and pass them to trackers."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from time import sleep

from wardround_common.errors import ConfigError
from wardround_server.reporting.results import Results
from wardround_server.reporting.results_builder import read_results
from wardround_server.reporting.status import read_status
from wardround_server.storage.ledger import Ledger

_POLL_INTERVAL_S = 2

_Path = str | os.PathLike[str]


def log_metrics(
    directory: _Path,
    *,
    tensorboard: _Path | None = None,
    mlflow: _Path | None = None,
    watch: bool = False,
) -> Results:
    """Log each committed task's metrics, with the task number as the step.

    Tasks that a destination already holds are skipped, so the call can be repeated.

    Args:
        directory: A run or coordinator directory.
        tensorboard: A TensorBoard log directory. Requires the extra `wardround[tensorboard]`.
        mlflow: A directory for a local `mlflow.db`, or an MLflow tracking URI. Requires the extra
            `wardround[mlflow]`.
        watch: Whether to log each new task until the run finishes or fails.

    Returns:
        The results that were logged.

    Raises:
        ConfigError: No destination is given, or its extra is not installed.
        StorageError: `directory` has no committed task, or MLflow rejects the write.
    """
    destinations = {"tensorboard": tensorboard, "mlflow": mlflow}
    writers = [_load_writer(name, path) for name, path in destinations.items() if path]
    if not writers:
        raise ConfigError("No destination for the metrics. Give --tensorboard, --mlflow or both.")
    run_directory = Path(directory).expanduser().resolve()
    ledger = Ledger.open(run_directory)

    def write_results() -> Results:
        results = read_results(ledger)
        for write in writers:
            write(run_directory.name, results)
        return results

    logged_count = 0
    while watch and (status := read_status(run_directory)).state not in ("finished", "failed"):
        if status.tasks_done > logged_count:
            logged_count = write_results().tasks_done
        sleep(_POLL_INTERVAL_S)
    return write_results()


def _load_writer(extra: str, destination: _Path) -> Callable[[str, Results], None]:
    try:
        module = import_module(f"wardround.tracking.{extra}_writer")
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"--{extra} requires the module {error.name}. Run: pip install 'wardround[{extra}]'"
        ) from error
    return partial(module.write_results, os.fspath(destination))
