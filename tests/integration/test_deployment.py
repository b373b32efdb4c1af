"""The life cycle of one deployment, with real processes.

Each module-scoped fixture advances the same deployment by one stage, and returns what it observed.
"""

import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest

from support.federation import LOOPBACK, Federation
from support.samples import make_plan_keys, run_simulation, wait_until
from wardround_server.directory import CoordinatorDirectory

MARKER = "PATIENT-4711"
NORTH, SOUTH = ("north", "ab"), ("south", "cd")


def count_epochs(federation):
    return federation.read_output("north").count("trained epoch")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with closing(Federation(tmp_path_factory.mktemp("deployment"))) as federation:
        yield federation.init()


@pytest.fixture(scope="module")
def marked_data(images, tmp_path_factory):
    """`images`, with MARKER in every path and in the name of an extra class."""
    data = shutil.copytree(images, tmp_path_factory.mktemp("data") / f"{MARKER}-data")
    for file in list(data.glob("*/*/*")):
        (file.parent / MARKER).mkdir(exist_ok=True)
        file.rename(file.parent / MARKER / f"{MARKER}-{file.name}")
    shutil.copytree(data / "train" / "a", data / "train" / f"{MARKER}-class")
    return data


@pytest.fixture(scope="module")
def edited_plan(deployment):
    deployment.write_plan(("nroth", "ab"))
    deployment.start("coordinator", "--stay", "--log-level", "debug")
    before = deployment.wait_for_status("waiting", "nroth")
    deployment.write_plan(NORTH)
    return SimpleNamespace(before=before, after=deployment.wait_for_status("waiting", "north"))


@pytest.fixture(scope="module")
def failed_run(deployment, marked_data, edited_plan):
    site = deployment.join("north", marked_data, proxy=f"http://{LOOPBACK}:{deployment.relay.port}")
    corrupt_path = marked_data / "val" / "a" / f"{MARKER}.png"
    corrupt_path.write_text(MARKER)
    deployment.start("north")
    status = deployment.wait_for_status("failed")
    corrupt_path.unlink()
    return SimpleNamespace(status=status, corrupt_path=corrupt_path, site=site)


@pytest.fixture(scope="module")
def paused_run(deployment, failed_run):
    deployment.write_plan(NORTH, epochs=10_000)
    wait_until(lambda: count_epochs(deployment))
    directories = (failed_run.site.root, deployment.coordinator)
    health_codes = [deployment.run_command("health", path).exit_code for path in directories]
    deployment.run_command("coordinator", "pause", deployment.coordinator)
    deployment.wait_for_status("waiting", "Paused")
    last_command = deployment.read_audit_log("north")[-1]["command"]
    epoch_count = count_epochs(deployment)
    deployment.write_plan(NORTH)
    deployment.run_command("coordinator", "resume", deployment.coordinator)
    deployment.wait_for_status("finished")
    return SimpleNamespace(
        health_codes=health_codes,
        last_command=last_command,
        later_epoch_count=count_epochs(deployment) - epoch_count,
    )


@pytest.fixture(scope="module")
def restored_run(deployment, marked_data, paused_run):
    """The coordinator moves to a new directory and certificate, and a second site is added."""
    run_command, backup_path = deployment.run_command, deployment.root / "backup.tar"
    old_root = deployment.coordinator
    assert run_command("coordinator", "backup", old_root, "--out", backup_path).exit_code == 0
    deployment.processes["coordinator"].terminate()
    deployment.processes["coordinator"].wait(30)
    stopped_health_code = run_command("health", old_root).exit_code
    deployment.coordinator = deployment.root / "moved"
    assert run_command("coordinator", "restore", backup_path, deployment.coordinator).exit_code == 0
    deployment.directory = CoordinatorDirectory(deployment.coordinator)
    deployment.write_plan(NORTH, SOUTH)
    deployment.start("coordinator")
    deployment.join("south", marked_data)
    deployment.wait_for_status("waiting", "south. It is offline")
    deployment.start("south")
    wait_until(lambda: "must confirm" in deployment.read_output("north"))
    unconfirmed_status = deployment.get_status()
    confirmation = run_command("coordinator", "confirm", deployment.coordinator, "--yes")
    unapproved_status = deployment.wait_for_status("waiting", "must approve")
    approval = run_command("site", "approve", deployment.root / "north")
    return SimpleNamespace(
        model=deployment.finish(),
        unapproved_status=unapproved_status,
        approval=approval.output,
        old_root=old_root,
        stopped_health_code=stopped_health_code,
        unconfirmed_status=unconfirmed_status,
        confirmation=confirmation.output,
    )


@pytest.mark.faults
class TestDeployment:
    def test_stay_plan_edit_is_reloaded(self, edited_plan):
        assert "nroth. It has not been invited" in edited_plan.before.detail
        assert "north. It has not been invited" in edited_plan.after.detail

    def test_site_failure_details_stay_at_site(self, failed_run):
        assert "1 of its images cannot be" in failed_run.status.detail
        assert str(failed_run.corrupt_path) in failed_run.site.log.read_text()

    def test_pause_cancels_site_job(self, paused_run):
        assert paused_run.last_command == "cancel"
        assert paused_run.later_epoch_count <= 2

    def test_health_succeeds_only_while_serving(self, paused_run, restored_run):
        assert paused_run.health_codes == [0, 0]
        assert restored_run.stopped_health_code == 1

    def test_restore_waits_until_keys_are_confirmed(self, deployment, restored_run):
        status = restored_run.unconfirmed_status
        assert "north. Its key was restored from a backup" in status.detail
        assert status.tasks_done == 1
        fingerprint = status.sites["north"].fingerprint
        assert f"{fingerprint}  north" in restored_run.confirmation
        assert fingerprint in deployment.read_output("north")

    def test_added_site_waits_until_its_key_is_approved(self, deployment, restored_run):
        fingerprint = deployment.get_status().sites["south"].fingerprint
        assert fingerprint in restored_run.unapproved_status.detail
        assert fingerprint in deployment.read_output("north")
        assert f"Approved south, with the key {fingerprint}" in restored_run.approval

    def test_restore_with_appended_task_matches_simulation(self, restored_run, images, tmp_path):
        run = run_simulation(images, tmp_path, plan=make_plan_keys(NORTH, SOUTH))
        assert restored_run.model == run.model_path.read_bytes()

    def test_finished_run_delivers_model_to_site(self, failed_run, restored_run):
        assert failed_run.site.model.read_bytes() == restored_run.model

    def test_status_and_log_cover_both_sites(self, deployment, restored_run):
        run_command, root = deployment.run_command, deployment.coordinator
        status = json.loads(run_command("coordinator", "status", root, "--json").output)
        assert (status["state"], status["tasks_done"]) == ("finished", 2)
        assert run_command("coordinator", "log", root).output.count("enrolled") == 2

    def test_appended_task_trains_only_new_site(self, deployment, restored_run):
        kinds = [entry["sent"]["kind"] for entry in deployment.read_audit_log("north")]
        assert kinds.count("weights") == 1

    def test_site_with_proxy_connects_through_it(self, deployment, restored_run):
        assert len(deployment.relay.tunnels) > 3

    def test_coordinator_files_contain_no_site_path(self, deployment, restored_run):
        paths = [*restored_run.old_root.rglob("*"), *deployment.coordinator.rglob("*")]
        paths.append(deployment.root / "coordinator.out")
        assert not [p for p in paths if p.is_file() and MARKER.encode() in p.read_bytes()]

    def test_log_file_follows_log_level_without_tracebacks(self, deployment, restored_run):
        debug_log = (restored_run.old_root / "coordinator.log").read_text()
        info_log = (deployment.coordinator / "coordinator.log").read_text()
        assert " DEBUG " in debug_log
        assert " DEBUG " not in info_log
        assert "Site south connected" in info_log
        assert "Traceback" not in debug_log + info_log + deployment.read_output("coordinator")


@pytest.mark.faults
def test_cancel_ends_run(federation, command):
    federation.init().write_plan(NORTH)
    federation.invite("north")
    coordinator = federation.start("coordinator")
    federation.wait_for_status("waiting", "has not joined")
    command("coordinator", "cancel", federation.coordinator)
    assert coordinator.wait(30) == 1
    assert "cancelled" in federation.get_status().detail


@pytest.mark.faults
def test_start_retired_site_is_not_waited_for(federation, command):
    federation.init().write_plan(NORTH)
    federation.invite("north")
    _, output = command("coordinator", "retire", federation.coordinator, "nort")
    assert "Did you mean 'north'" in output
    command("coordinator", "retire", federation.coordinator, "north")
    assert federation.start("coordinator").wait(60) == 1
    assert "Every site in the plan is retired" in federation.read_output("coordinator")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "new", "--address", "example.org"], "is not HOST:PORT"),
        (["init", "new", "--address", "https://example.org:1"], "is not HOST:PORT"),
        (["init", "existing", "--address", "localhost:1"], "occupied"),
        (["invite", "existing", "../x", "--out", "x"], "../x"),
        (["invite", "existing", "north", "--out", "existing/ledger.sqlite"], "exists"),
        (["invite", "new", "north", "--out", "x"], "not a coordinator directory"),
        (["status", "new"], "holds no ledger"),
        (["start", "existing", "--plan", "absent.toml"], "Cannot read the plan"),
        (["restore", "existing/coordinator.toml", "new"], "not a backup"),
    ],
)
def test_coordinator_command_invalid_input_prints_error(command, arguments, message):
    assert command("coordinator", "init", "existing", "--address", "localhost:1")[0] == 0
    exit_code, output = command("coordinator", *arguments)
    assert (exit_code, message in output) == (1, True)
