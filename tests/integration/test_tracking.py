"""`log-metrics`: TensorBoard event files and MLflow stores."""

import os
import shutil
import struct
import subprocess
import sys
from collections import defaultdict

import pytest
from tensorboardX.proto.event_pb2 import Event

import wardround
from support.samples import make_plan_keys, run_simulation
from wardround_server.reporting.status import Status
from wardround_server.storage.ledger import Ledger

UNSAFE_NAME = "../a b?"
TASKS = (("north", [UNSAFE_NAME, "b"]), ("south", "c"))


@pytest.fixture(scope="module")
def runs(images, tmp_path_factory):
    """A copy of a run after its first task, and the run after its second."""
    root = tmp_path_factory.mktemp("tracking")
    options = {"method": "frozen", "labels": {"a": UNSAFE_NAME}}
    run_simulation(images, root / "run", plan=make_plan_keys(TASKS[0]), **options)
    partial_directory = shutil.copytree(root / "run", root / "earlier" / "run")
    return partial_directory, run_simulation(
        images, root / "run", plan=make_plan_keys(*TASKS), **options
    )


def read_event_files(directory):
    """Parse TFRecords: an 8-byte length, a 4-byte CRC, the payload and a 4-byte CRC."""
    series = defaultdict(list)
    for path in sorted(directory.glob("*/events.out.tfevents.*")):
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack("<Q", content[:8])
            event = Event.FromString(content[12 : 12 + length])
            content = content[16 + length :]
            for value in event.summary.value:
                series[value.tag].append((event.step, value.simple_value))
    return series


def get_expected_series(run):
    scores = [task.scores.balanced_accuracy for task in run.results.tasks]
    return [(number, pytest.approx(score)) for number, score in enumerate(scores, 1)]


def test_tensorboard_repeated_calls_log_each_task_once(runs, command, tmp_path):
    partial_directory, run = runs
    for directory in (partial_directory, run.directory, run.directory):
        assert command("log-metrics", directory, "--tensorboard", "logs")[0] == 0
    series = read_event_files(tmp_path / "logs")
    assert series["test/balanced_accuracy"] == get_expected_series(run)
    assert series["site/south/accuracy"] == [
        (2, pytest.approx(run.results.per_site["south"].accuracy))
    ]
    assert [step for step, _ in series["test/forgetting"]] == [2]
    assert len({name.split("/")[1] for name in series if name.startswith("class/")}) == 3


def test_mlflow_repeated_calls_log_each_task_once(runs, tmp_path, monkeypatch):
    # Imported here because it takes seconds, and through the writer to disable telemetry.
    from wardround.tracking.mlflow_writer import MlflowClient

    partial_directory, run = runs
    monkeypatch.chdir(tmp_path)
    wardround.log_metrics(partial_directory, mlflow="store")
    uri = f"sqlite:///{tmp_path}/store/mlflow.db"
    for destination in (uri, "store"):
        wardround.log_metrics(run.directory, mlflow=destination)
    client = MlflowClient(uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("wardround").experiment_id])
    history = client.get_metric_history(logged.info.run_id, "test/balanced_accuracy")
    assert sorted((metric.step, metric.value) for metric in history) == get_expected_series(run)
    assert (logged.data.params["method"], logged.info.status) == ("frozen", "FINISHED")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_mlflow_import_starts_no_telemetry_client():
    code = (
        "import wardround.tracking.mlflow_writer, mlflow.telemetry as telemetry;"
        "assert telemetry.get_telemetry_client() is None"
    )
    # MLflow also disables telemetry when it detects pytest or CI from the environment.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_log_metrics_watch_logs_each_task_until_run_finishes(runs, tmp_path, monkeypatch):
    partial_directory, run = runs
    directory = shutil.copytree(partial_directory, tmp_path / "run")
    Ledger(directory).set_note("status", Status(state="running").model_dump_json())
    logged_while_running = []

    def finish_run(_):
        logged_while_running.extend(read_event_files(tmp_path / "logs")["test/balanced_accuracy"])
        shutil.copytree(run.directory, directory, dirs_exist_ok=True)

    monkeypatch.setattr("wardround.tracking.exporter.sleep", finish_run)
    wardround.log_metrics(directory, tensorboard=tmp_path / "logs", watch=True)
    assert logged_while_running == get_expected_series(run)[:1]
    assert read_event_files(tmp_path / "logs")["test/balanced_accuracy"] == get_expected_series(run)


def test_log_metrics_missing_extra_error_gives_install_command(runs, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    monkeypatch.delitem(sys.modules, "wardround.tracking.tensorboard_writer", raising=False)
    exit_code, output = command("log-metrics", runs[0], "--tensorboard", "logs")
    assert (exit_code, "pip install 'wardround[tensorboard]'" in output) == (1, True)


def test_log_metrics_without_destination_is_rejected(runs, command):
    assert "Give --tensorboard, --mlflow or both" in command("log-metrics", runs[0])[1]
