"""Files stored by a release open whole, and their runs resume.

Each archive holds generated images and that release's output. tests/fixtures/make_deployment.py
describes the deployment archives, whose private keys are throwaway test keys.
"""

import json
import shutil
import tarfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from PIL import Image
from safetensors.numpy import load_file

import wardround
from support.samples import RecordingCallback, make_image, make_plan_keys
from wardround.simulation.in_process_transport import start_in_process_sites
from wardround_client.config import SiteDirectory
from wardround_common.plan import make_plan, read_plan_file
from wardround_server.cancellation import CancellationToken
from wardround_server.reporting.results_builder import read_results
from wardround_server.reporting.status_tracker import StatusTracker
from wardround_server.storage.ledger import Ledger
from wardround_server.workflow.coordinator import run_plan

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = ("0.4.0", "0.5.0")
SITES = ("north", "south")
NEW_TASK = {"site": "north", "classes": ["e"]}

each_deployment = pytest.mark.parametrize("name", ["refresh", "no-refresh"])


class FailOnWaitCallback(RecordingCallback):
    """A deployment waits for a site without a timeout, which would hang the test."""

    def raise_if_waiting(self):
        assert not [event for event in self.events if event.startswith("Waiting")]


def run_in_process(deployment):
    """Run the deployment's plan, with its sites in this process."""
    plan, ledger = make_plan(read_plan_file(deployment.plan)), Ledger(deployment.coordinator)
    directories = {site: SiteDirectory(deployment.root / site) for site in SITES}
    callback = FailOnWaitCallback()
    with StatusTracker(ledger, callback) as tracker, start_in_process_sites(directories) as sites:
        token = CancellationToken(callback.raise_if_waiting)
        return run_plan(plan, ledger, sites, tracker, is_deployment=True, cancellation=token)


def update_toml(path, **keys):
    path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | keys))


def extract_archive(name, directory):
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def assert_predictions_equal(model_path, images, predictions_path):
    expected = json.loads(predictions_path.read_text())
    actual = [row.probabilities for row in wardround.load_model(model_path).predict(images)]
    assert actual == [pytest.approx(row, abs=1e-3) for row in expected]


def assert_contains(actual, expected, path="results"):
    """Every value in `expected` is in `actual`, which may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert actual == pytest.approx(expected), path


def assert_ledger_matches_results(ledger_directory, results_path):
    expected = json.loads(results_path.read_text())
    # 0.4.0 listed every decline, however small.
    del expected["format"], expected["declines"]
    assert_contains(read_results(Ledger.open(ledger_directory)).model_dump(mode="json"), expected)


@dataclass(frozen=True)
class Deployment:
    root: Path
    release: str

    @property
    def coordinator(self):
        return self.root / "coordinator"

    @property
    def plan(self):
        return self.coordinator / "plan.toml"

    @property
    def data(self):
        return self.root.parent / "data"

    def assert_resumed(self, results):
        versions = [task.version for task in results.tasks]
        assert versions == [self.release, self.release, wardround.__version__]

    def upgrade(self):
        """Apply the changelog's upgrade steps."""
        if self.release == "0.4.0":
            update_toml(self.root / "south" / "site.toml", ignore_patient_ids=True)

    def append_task(self, task):
        update_toml(self.plan, task=[*tomllib.loads(self.plan.read_text())["task"], task])

    def resume(self, task=NEW_TASK):
        self.upgrade()
        self.append_task(task)
        return run_in_process(self)

    def read_training_counts(self):
        return Ledger.open(self.coordinator).read_tasks()[-1].knowledge.counts.tolist()

    def read_head_weight(self):
        """Centred over classes and scaled to unit norm, so that temperature has no effect."""
        weight = load_file(self.coordinator / "model.safetensors")["head.weight"]
        weight = weight - weight.mean(0)
        return weight / np.linalg.norm(weight)


@pytest.fixture(params=RELEASES)
def extract_deployment(request, tmp_path_factory):
    def extract(name):
        release, directory = request.param, tmp_path_factory.mktemp("released")
        return Deployment(extract_archive(f"deployment-{release}", directory) / name, release)

    return extract


@each_deployment
@pytest.mark.parametrize("owner", ["coordinator", "north"])
def test_released_model_file_predicts_stored_probabilities(extract_deployment, name, owner):
    deployment = extract_deployment(name)
    assert_predictions_equal(
        deployment.root / owner / "model.safetensors",
        deployment.data / "south" / "c",
        deployment.root / "predictions.json",
    )


@each_deployment
def test_released_ledger_yields_stored_results(extract_deployment, name):
    coordinator = extract_deployment(name).coordinator
    assert_ledger_matches_results(coordinator, coordinator / "results.json")


@each_deployment
def test_released_deployment_with_new_task_resumes(extract_deployment, name):
    deployment = extract_deployment(name)
    stored = json.loads((deployment.coordinator / "results.json").read_text())
    deployment.assert_resumed(results := deployment.resume())
    assert results.classes == tuple("abcde")
    assert [list(row[:2]) for row in results.accuracy_matrix[:2]] == stored["accuracy_matrix"]
    assert results.average_accuracy > 0.8
    model = (deployment.coordinator / "model.safetensors").read_bytes()
    assert (deployment.root / "south" / "model.safetensors").read_bytes() == model


def test_released_backup_restores_and_resumes(extract_deployment, command):
    deployment = extract_deployment("no-refresh")
    original = deployment.coordinator.rename(deployment.root / "original")
    backup = deployment.root / "backup.tar"
    assert command("coordinator", "restore", backup, deployment.coordinator)[0] == 0
    assert_ledger_matches_results(deployment.coordinator, original / "results.json")
    key = Path("tls", "authority.key")
    assert (deployment.coordinator / key).read_bytes() == (original / key).read_bytes()
    deployment.assert_resumed(deployment.resume())


def test_released_shelf_gives_head_of_uninterrupted_run(extract_deployment):
    resumed, uninterrupted = (extract_deployment("no-refresh") for _ in range(2))
    for site in SITES:
        shutil.rmtree(uninterrupted.root / site / "shelf")
        shutil.rmtree(uninterrupted.root / site / "cohorts")
    (uninterrupted.coordinator / "ledger.sqlite").unlink()
    for deployment in (resumed, uninterrupted):
        deployment.resume()
    assert np.linalg.norm(resumed.read_head_weight() - uninterrupted.read_head_weight()) < 0.02
    assert all(any((resumed.root / site / "shelf").glob("*.statistics")) for site in SITES)


def test_released_cohorts_exclude_images_added_later(extract_deployment):
    deployment = extract_deployment("refresh")
    stored_counts = deployment.read_training_counts()
    stored = json.loads((deployment.coordinator / "results.json").read_text())
    with (deployment.data / "north" / "labels.csv").open("a") as labels:
        for index in range(40):
            labels.write(f"images/new-{index}.png,a,Q{index}\n")
            for label, directory in (("a", "north/images"), ("c", "south/c")):
                image = Image.fromarray(make_image(label, index, side=12))
                image.save(deployment.data / directory / f"new-{index}.png")
    results = deployment.resume()
    assert deployment.read_training_counts()[:4] == stored_counts
    for label, scores in stored["per_class"].items():
        assert results.per_class[label].test_images == scores["test_images"]


@pytest.mark.faults
@pytest.mark.parametrize("release", RELEASES)
def test_released_deployment_over_flower_resumes_with_stored_keys(
    federation, command, tmp_path, release
):
    extract_archive(f"deployment-{release}", tmp_path / "archive")
    deployment = Deployment(tmp_path, release)
    for name in ("coordinator", *SITES):
        (tmp_path / "archive" / "no-refresh" / name).rename(tmp_path / name)
    # The stored port may be in use, and the stored server certificate may have expired.
    address = f"127.0.0.1:{federation.port}"
    assert command("coordinator", "renew", deployment.coordinator, "--address", address)[0] == 0
    for site in SITES:
        update_toml(tmp_path / site / "site.toml", address=address, data=f"../archive/data/{site}")
    deployment.upgrade()
    deployment.append_task(NEW_TASK)
    for name in ("coordinator", *SITES):
        federation.start(name)
    model = federation.finish()
    deployment.assert_resumed(read_results(Ledger.open(deployment.coordinator)))
    assert (tmp_path / "south" / "model.safetensors").read_bytes() == model


@pytest.fixture
def simulation(tmp_path):
    return extract_archive("run-0.1.0", tmp_path)


def test_released_simulation_model_predicts_stored_probabilities(simulation):
    assert_predictions_equal(
        simulation / "run" / "model.safetensors",
        simulation / "data" / "test",
        simulation / "predicted.json",
    )


def test_released_simulation_ledger_yields_stored_accuracy(simulation):
    stored = wardround.Results.model_validate_json((simulation / "run/results.json").read_text())
    assert read_results(Ledger.open(simulation / "run")).accuracy_matrix == stored.accuracy_matrix


def test_released_simulation_with_new_task_resumes(simulation):
    plan = make_plan_keys(("north", "a"), ("south", "b"), ("east", "c"), weights="gone.safetensors")
    results = wardround.simulate(
        simulation / "data", plan=plan, method="frozen", in_process=True, out=simulation / "run"
    ).results
    assert [task.version for task in results.tasks] == ["0.1.0", "0.1.0", wardround.__version__]
    assert results.classes == ("a", "b", "c")
