"""Rollback, removal, rejected contributions, data changes and the inventory command."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import pytest
import tomli_w
from starlette.testclient import TestClient

from support.in_process_federation import NORTH, SOUTH, InProcessFederation
from support.samples import TINY, RecordingCallback, make_plan_keys, run_simulation, wait_until
from wardround.simulation.in_process_transport import start_in_process_sites
from wardround_common.protocol.commands import Command, StartJob, unpack_message
from wardround_common.runtime.processes import find_free_ports
from wardround_server import service
from wardround_server.directory import CoordinatorDirectory
from wardround_server.identity.membership import Membership
from wardround_server.reporting.status import read_status
from wardround_server.storage.membership_store import open_membership_store
from wardround_server.views import dashboard
from wardround_server.workflow.contribution_check import ContributionRejectedError
from wardround_server.workflow.task_runner import TaskRunner

FROZEN = {"method": "frozen"}


@pytest.fixture
def study(hospitals):
    """`hospitals`, enrolled in a coordinator directory."""
    address = f"127.0.0.1:{find_free_ports(1)[0]}"
    hospitals.directory = CoordinatorDirectory.create(hospitals.root / "study", address)
    hospitals.ledger, hospitals.path = hospitals.directory.ledger, hospitals.directory.root
    for name in hospitals.sites:
        Membership(hospitals.ledger).invite(name, 60)
        with open_membership_store(hospitals.ledger, write=True) as store:
            store.add_key(name, f"key of {name}")
            store.set_status(name, "enrolled")
    return hospitals


@pytest.fixture
def serve(study, monkeypatch):
    """Return a context manager that runs the service in a thread, without Flower."""

    @contextmanager
    def run_service():
        with start_in_process_sites(study.sites) as transport, ThreadPoolExecutor(1) as pool:
            transport.serve_sites = lambda _: nullcontext()
            monkeypatch.setattr(service, "FlowerTransport", lambda *_: transport)
            instance = service.Service(study.directory, None, RecordingCallback(), stay=False)
            future = pool.submit(instance.run)
            try:
                wait_until(lambda: study.ledger.read_events()[-1][1].startswith(("S", "T")))
                yield future
            finally:
                study.ledger.set_note("hold", "cancelled")
                with suppress(service.RunCancelledError):
                    future.result()

    monkeypatch.setattr("wardround_server.reporting.status.compute_fingerprint", str)
    monkeypatch.setattr("wardround_server.reporting.status_writer._SAVE_INTERVAL_S", 0.1)
    return run_service


@pytest.fixture
def get_page(study, monkeypatch):
    monkeypatch.setattr("wardround_server.reporting.status.compute_fingerprint", str)
    app = dashboard._Dashboard(study.path, None).create_app()
    return TestClient(app, base_url="http://localhost").get


@pytest.fixture
def reject_tasks(monkeypatch):
    """Return a function that makes the check reject the tasks of a site."""
    run = TaskRunner.run

    def install(site):
        def run_or_reject(self):
            if self._task.site == site and not self._accept_contribution:
                raise ContributionRejectedError(site, self._number, f"{site} swaps b and c.")
            return run(self)

        monkeypatch.setattr(TaskRunner, "run", run_or_reject)

    return install


def record_requests(intercept):
    requests = []

    def forward_message(payload, deliver):
        if isinstance(action := unpack_message(Command, payload).action, StartJob):
            requests.append(action.request)
        return deliver(payload)

    intercept(forward_message)
    return requests


def read_model(directory):
    return (directory / "model.safetensors").read_bytes()


def test_rollback_restores_earlier_model_and_keeps_history(study, command, get_page, intercept):
    study.run(NORTH, **FROZEN)
    first_model = read_model(study.path)
    study.run(NORTH, SOUTH, **FROZEN)
    second_model, second_entry = read_model(study.path), study.ledger.read_task(2)
    assert "from 0 to 1" in command("coordinator", "rollback", study.path, "--to-task", 2)[1]
    assert command("coordinator", "rollback", study.path, "--to-task", 1)[0] == 0
    assert read_model(study.path) == first_model
    assert get_page("/models/rolled-back-1.safetensors").content == second_model
    assert "rolled back from task 2 to task 1" in get_page("/sections").json()["status"]
    requests = record_requests(intercept)
    assert study.run(NORTH, ("south", "bd"), **FROZEN).classes == tuple("abd")
    classes = [
        item for r in requests if r.kind == "survey" for item in r.classes if not item.pinned
    ]
    assert {item.name: item.history for item in classes} == {
        "b": (second_entry.cohort[0].manifest,),
        "d": (),
    }


def test_remove_equals_run_that_never_had_site_and_deletes_its_weights(study, command, tmp_path):
    keys, last = {"gate": False, "evaluate": "last"}, ("north", "d")
    study.run(NORTH, SOUTH, last, **keys)
    influenced = study.ledger.read_tasks()[1:]
    command("coordinator", "rollback", study.path, "--to-task", 2)
    assert {e.encoder.weights for e in influenced} < study.ledger.weights.list_digests()
    assert command("coordinator", "remove", study.path, "south", "--yes")[0] == 0
    stored = (study.path / "ledger.sqlite").read_bytes()
    for entry in influenced:
        assert entry.encoder.weights not in study.ledger.weights.list_digests()
        assert entry.head.bias.tobytes() not in stored
    assert not any(b"south" in path.read_bytes() for path in study.path.glob("[rt][ea]*.*"))
    results = study.run(NORTH, SOUTH, last, retired=Membership(study.ledger).list_retired(), **keys)
    control = InProcessFederation(tmp_path / "control")
    assert results.accuracy_matrix == control.run(NORTH, last, **keys).accuracy_matrix
    assert results.classes == tuple("abd")
    assert read_model(study.path) == read_model(control.root)


def test_remove_first_site_deletes_outputs(study, command):
    study.run(NORTH, **FROZEN)
    assert "Did you mean 'north'" in command("coordinator", "remove", study.path, "nroth")[1]
    command("coordinator", "remove", study.path, "north", "--yes")
    assert [*study.path.glob("[rm][eo]*"), *study.path.glob("tables/*")] == []


@pytest.mark.parametrize(("decision", "classes"), [("accept", "abc"), ("skip", "ab")])
def test_rejection_waits_for_decision_that_outlives_restart(
    study, serve, command, reject_tasks, get_page, decision, classes
):
    reject_tasks("south")
    assert "none to skip" in command("coordinator", "skip", study.path)[1]
    study.directory.plan.write_text(tomli_w.dumps(make_plan_keys(NORTH, SOUTH, **TINY, **FROZEN)))
    with serve() as future:
        wait_until(lambda: "decision" in read_status(study.path).detail)
        page = get_page("/sections").json()["status"]
        assert "south swaps b and c" in page
        assert f"wardround coordinator {decision} {study.path}" in page
        assert study.ledger.count_tasks() == 1
        assert command("coordinator", decision, study.path)[0] == 0
        assert future.result(120).classes == tuple(classes)
    results = study.run(NORTH, SOUTH, evaluate="last", **FROZEN)
    assert results.classes == tuple(classes)
    assert ("south" in results.per_site) == (decision == "accept")


def test_simulation_skips_rejected_last_task_and_scores_the_one_before(
    images, tmp_path, reject_tasks
):
    reject_tasks("site-2")
    options = {"tasks": "a,b/b,c", "evaluate": "last", **FROZEN}
    for expected in ("Skipped the contribution of site site-2 (b, c)", "leaves out the contri"):
        callback = RecordingCallback()
        results = run_simulation(images, tmp_path, callback=callback, **options).results
        assert any(expected in event for event in callback.events)
        assert (results.tasks_planned, list(results.per_site)) == (1, ["site-1"])
    assert results.skipped[0].reason == "site-2 swaps b and c."
    assert "A contribution of site-2 failed its check" in (tmp_path / "report.html").read_text()


def test_data_removed_during_run_takes_new_inventory(hospitals, intercept):
    is_removed = threading.Event()

    def forward_message(payload, deliver):
        if hospitals.ledger.count_tasks() and not is_removed.is_set():
            is_removed.set()
            hospitals.remove_images("c", 1, site="south")
            hospitals.configure("south", max_job_hours=1)  # Makes the site list its data again.
        return deliver(payload)

    intercept(forward_message)
    hospitals.run(NORTH, SOUTH, **FROZEN)
    # If south released 'c' before it noticed the removal, it leaves out 9 more patients.
    assert hospitals.training_counts in ([30, 60, 29], [30, 60, 20])
    assert hospitals.has_event("The data at site south changed during the run")


def test_inventory_without_service_says_how_to_start_it(study, command):
    code, output = command("coordinator", "inventory", study.path, "--classes", "a")
    assert code == 1
    assert "wardround coordinator start" in output


def test_inventory_rounds_counts_at_site_and_names_only_requested_classes(
    study, serve, command, get_page
):
    study.remove_images("a", 23)
    study.remove_images("b", 1)
    study.sites["south"].pause_marker.touch()
    with serve():
        code, output = command("coordinator", "inventory", study.path, "--classes", "a, B,x")
        assert code == 1
        assert "Site south has not replied. Its operator has paused it." in output
        study.sites["south"].pause_marker.unlink()
        wait_until(lambda: not read_status(study.path).class_counts.list_problems())
    table = read_status(study.path).class_counts
    assert [counts.train for counts in table.sites["north"].reply.classes] == [0, 20, 0]
    assert table.format_rows() == [
        ["a", "<10 / <10", "30 / <10"],
        ["B", "20 / <10", "30 / <10"],
        ["x", "<10 / <10", "<10 / <10"],
    ]
    assert "20 / &lt;10" in get_page("/sections").json()["status"]
