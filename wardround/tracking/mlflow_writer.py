"""Write metrics and settings to an MLflow tracking store."""

import os
import time
from pathlib import Path

# Importing mlflow starts its telemetry client unless this is already set.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run
from sqlalchemy import URL

from wardround.tracking.series import collect_scalars, get_run_id
from wardround_common.errors import StorageError
from wardround_server.reporting.results import Results

_EXPERIMENT_NAME = "wardround"
_RUN_ID_TAG = "wardround_run_id"
_TASK_COUNT_TAG = "wardround_tasks_done"


def write_results(destination: str, run_name: str, results: Results) -> None:
    """Add the new tasks to this run at `destination`: a directory or a tracking URI."""
    try:
        client = MlflowClient(destination if "://" in destination else _make_local_uri(destination))
        run = _get_or_create_run(client, run_name, results)
        logged_count = int(run.data.tags.get(_TASK_COUNT_TAG, 0))
        for task_number, task in enumerate(results.tasks[logged_count:], logged_count + 1):
            timestamp_ms = int(1000 * time.time())
            scalars = collect_scalars(task).items()
            metrics = [Metric(name, value, timestamp_ms, task_number) for name, value in scalars]
            client.log_batch(run.info.run_id, metrics, synchronous=True)
            client.set_tag(run.info.run_id, _TASK_COUNT_TAG, task_number, synchronous=True)
        is_finished = results.tasks_done == results.tasks_planned
        client.set_terminated(run.info.run_id, "FINISHED" if is_finished else "RUNNING")
    except MlflowException as error:
        raise StorageError(f"Cannot write to the store that --mlflow names: {error}") from error


def _make_local_uri(destination: str) -> str:
    directory = Path(destination).expanduser().absolute()
    directory.mkdir(parents=True, exist_ok=True)
    return str(URL.create("sqlite", database=str(directory / "mlflow.db")))


def _get_or_create_run(client: MlflowClient, run_name: str, results: Results) -> Run:
    experiment = client.get_experiment_by_name(_EXPERIMENT_NAME)
    experiment_id = (
        experiment.experiment_id if experiment else client.create_experiment(_EXPERIMENT_NAME)
    )
    run_id = get_run_id(results)
    if runs := client.search_runs([experiment_id], f"tags.{_RUN_ID_TAG} = '{run_id}'"):
        return runs[0]
    run = client.create_run(experiment_id, tags={_RUN_ID_TAG: run_id}, run_name=run_name)
    settings = results.settings.model_dump(mode="json") | {"synthetic": results.synthetic}
    parameters = [Param(name, str(value)) for name, value in settings.items()]
    client.log_batch(run.info.run_id, params=parameters, synchronous=True)
    return run
