"""How long tasks train: defaults, sizing by measured throughput, and pooled convergence."""

import pytest

from support.findings import write_findings
from support.requests import SimulatedCrashError, record_requests
from support.samples import run_simulation, write_classes
from wardround_client.worker.handlers import throughput
from wardround_common.errors import ConfigError
from wardround_server.storage.ledger import Ledger


def test_epoch_count_is_high_only_from_random_weights(images, tmp_path):
    results = run_simulation(images, tmp_path, tasks="a,b/c,d", epochs=None, gate=False).results
    assert [task.epochs for task in results.tasks] == [12, 3]
    assert ["turns" in task.losses[0] for task in results.tasks] == [True, False]


def test_sized_run_measures_once_stops_early_and_resumes_unchanged(
    tmp_path, intercept, monkeypatch
):
    data = write_classes(tmp_path / "data", "ab", {"train": 8, "val": 15, "test": 3})
    options = {"tasks": "a,b", "method": "finetune", "epochs": None, "time_budget_minutes": 60}
    monkeypatch.setattr(throughput, "_rates", {})
    requests = record_requests(intercept, lambda request: request.kind == "train")
    with pytest.raises(SimulatedCrashError):
        run_simulation(data, tmp_path / "run", **options)
    assert [request.kind for request in requests].count("throughput") == 1
    recorded = Ledger(tmp_path / "run").read_setup()
    assert recorded.throughput["site-1"].images_per_second > 0

    requests = record_requests(intercept)
    results = run_simulation(data, tmp_path / "run", **options).results
    assert "throughput" not in {request.kind for request in requests}
    assert results.settings == recorded.settings
    assert 5 < results.tasks[0].epochs < results.settings.max_epochs == 30
    with pytest.raises(ConfigError, match=r"time_budget_minutes was 60\.0 and is now 5\.0"):
        run_simulation(data, tmp_path / "run", **options | {"time_budget_minutes": 5})


def test_memorisation_stops_task_even_if_budget_adds_no_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr("wardround_client.learning.early_stopping._MAX_MEMBERSHIP_AUC_GAIN", -1)
    data = write_classes(tmp_path / "data", "abcd", {"train": 8, "val": 15, "test": 3})
    options = {"method": "finetune", "epochs": None, "time_budget_minutes": 1e-6}
    results = run_simulation(data, tmp_path / "run", tasks="a,b/c,d", **options).results
    from_random_weights, from_teacher = (task.epochs for task in results.tasks)
    assert (from_random_weights > 5, from_teacher, results.settings.max_epochs) == (True, 1, 3)


@pytest.mark.slow
def test_pooled_trains_until_validation_error_stops_improving(images, tmp_path):
    options = {"method": "pooled", "epochs": None, "image_size": None, "time_budget_minutes": 1e-4}
    results = run_simulation(images, tmp_path, tasks="a,b/c,d", **options).results
    assert 5 < results.tasks[0].epochs < results.settings.max_epochs == 100
    assert results.settings.image_size == 64
    assert results.average_accuracy > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_epochs"),
    [
        ({"method": "fedavg", "laps": 2}, [0, 2]),
        ({"laps": 2}, [1, 1, 1, 1]),
        ({"method": "pooled", "epochs": None}, [13, 0, 0]),
    ],
)
def test_multi_label_run_supports_each_schedule(tmp_path, monkeypatch, options, expected_epochs):
    monkeypatch.setattr("wardround_server.workflow.sizing._POOLED_MAX_EPOCHS", 13)
    monkeypatch.setattr("wardround_client.learning.early_stopping._STOP_EPOCHS", 13)
    write_findings(tmp_path / "data")
    options = {"task_type": "multi-label", "sites": 2, **options}
    results = run_simulation(tmp_path / "data", tmp_path / "run", **options).results
    assert [task.epochs for task in results.tasks] == expected_epochs
    assert results.auroc is not None
