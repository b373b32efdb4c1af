"""After each fault, the run must end with the same model as a run without faults."""

import errno
import itertools
import re
import shutil
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager

import httpx
import pytest

from support.federation import inject_upload_failure
from support.samples import make_plan_keys, run_simulation, wait_until
from wardround_client.worker import crash_counter
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.service import Service
from wardround_server.transport.flower import FlowerTransport
from wardround_server.transport.site_client import SiteUnreachableError

pytestmark = pytest.mark.faults

TASKS = (("north", "ab"), ("north", "cd"))
OPTIONS = {"epochs": 120, "gate": False}


@pytest.fixture(scope="module")
def baseline_model_bytes(images, tmp_path_factory):
    run = run_simulation(
        images, tmp_path_factory.mktemp("run"), plan=make_plan_keys(*TASKS), **OPTIONS
    )
    return run.model_path.read_bytes()


def start_federation(federation, images):
    federation.init().write_plan(*TASKS, **OPTIONS)
    federation.start("coordinator")
    federation.join("north", images)
    federation.start("north")


def wait_for_training(federation, task=1):
    wait_until(lambda: f"Task {task}: trained epoch 5 " in federation.read_output("north"))


def read_log(federation):
    return (federation.coordinator / "coordinator.log").read_text()


def assert_recovery(federation, baseline_model_bytes):
    assert federation.finish() == baseline_model_bytes
    # An epoch is logged after its checkpoint is saved, so none may be logged twice.
    epochs = Counter(re.findall(r"Task \d: trained epoch \d+", federation.read_output("north")))
    assert set(epochs.values()) == {1}
    assert "a copy of its site directory" not in read_log(federation)


def test_supervisor_supernode_at_max_age_is_replaced(federation, images, baseline_model_bytes):
    federation.init().write_plan(*TASKS, **OPTIONS)
    federation.start("coordinator")
    federation.join("north", images)
    code = "from wardround_client import supervisor; supervisor.MAX_SUPERNODE_AGE_S = 15\n"
    federation.start("north", program=("-c", code + "from wardround.cli import main; main()"))
    assert_recovery(federation, baseline_model_bytes)
    assert federation.read_output("north").count("Connecting to the coordinator") > 1


def kill_process(federation, target):
    if target in ("coordinator", "north"):
        federation.processes[target].kill()
        federation.processes[target].wait()
        federation.relay.forwarding.set()
        federation.start(target)
    else:
        owner = "coordinator" if target == "flower_superlink" else "north"
        federation.find_child(owner, target).kill()
        federation.relay.forwarding.set()


@pytest.mark.parametrize(
    "target", ["coordinator", "flower_superlink", "run_supernode", "run_worker_process", "north"]
)
def test_run_sigkill_during_transfers_and_training_recovers(
    federation, images, baseline_model_bytes, target
):
    federation.relay.stall_transfer("down")
    start_federation(federation, images)
    assert federation.relay.stalled.wait(120)
    kill_process(federation, target)
    wait_for_training(federation)
    federation.relay.stall_transfer("up")
    assert federation.relay.stalled.wait(120)
    kill_process(federation, target)
    wait_for_training(federation, task=2)
    kill_process(federation, target)
    assert_recovery(federation, baseline_model_bytes)


def test_run_repeated_worker_crashes_fails_then_resumes(federation, images, baseline_model_bytes):
    start_federation(federation, images)
    for crash_count in range(crash_counter.MAX_CONSECUTIVE_CRASHES):
        training = re.compile(rf"(?s)(Restarting it.*){{{crash_count}}}trained epoch")
        wait_until(lambda training=training: training.search(federation.read_output("north")))
        federation.find_child("north", "run_worker_process").kill()
    assert federation.processes["coordinator"].wait(120) == 1
    assert "probably out of memory" in federation.read_output("coordinator")
    federation.start("coordinator")
    assert_recovery(federation, baseline_model_bytes)


def test_run_stalled_upload_is_reported_and_retried_within_2_minutes(
    federation, images, baseline_model_bytes, monkeypatch, tmp_path
):
    inject_upload_failure(tmp_path / "hook", monkeypatch)
    start_federation(federation, images)
    wait_until(lambda: "ObjectPushError" in federation.read_output("north"), 300)
    stall_time = time.monotonic()
    status = federation.wait_for_status("waiting", "A transfer stalled")
    assert status.step_seconds_left is None
    wait_until(lambda: "is responding" in federation.read_output("coordinator").split("stalled")[1])
    assert time.monotonic() - stall_time < 120
    assert "A transfer stalled" in read_log(federation)
    assert_recovery(federation, baseline_model_bytes)


def test_run_copied_site_directory_is_named_as_cause(federation, images, baseline_model_bytes):
    start_federation(federation, images)
    wait_for_training(federation)
    federation.run_command("coordinator", "pause", federation.coordinator)
    federation.wait_for_status("waiting", "Paused")
    shutil.copytree(federation.root / "north", federation.root / "copy")
    copy = federation.start("copy")
    wait_until(lambda: "Site north connected" in read_log(federation).split("Paused")[1])
    federation.run_command("coordinator", "resume", federation.coordinator)
    federation.wait_for_status("waiting", "a copy of its site directory", timeout_s=60)
    copy.kill()
    assert federation.finish() == baseline_model_bytes


def test_run_90_second_network_outage_recovers(federation, images, baseline_model_bytes):
    start_federation(federation, images)
    wait_for_training(federation)
    federation.relay.forwarding.clear()
    time.sleep(90)
    assert "Waiting for north" in federation.get_status().detail
    federation.relay.forwarding.set()
    assert_recovery(federation, baseline_model_bytes)


@contextmanager
def create_small_disk(directory):
    directory.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", directory]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def fill_disk(directory):
    with (directory / "filler").open("ab", buffering=0) as filler:
        try:
            while True:
                filler.write(bytes(4096))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


def test_run_full_disk_at_site_and_coordinator_recovers(federation, images, baseline_model_bytes):
    site = federation.root / "north"
    with create_small_disk(site), create_small_disk(federation.coordinator):
        start_federation(federation, images)
        for task, (directory, message) in enumerate(
            [(site, "Its disk is full"), (federation.coordinator, "coordinator's disk is full")], 1
        ):
            wait_for_training(federation, task)
            wait_until(
                lambda path=directory, text=message: (
                    fill_disk(path) or text in federation.read_output("coordinator")
                )
            )
            time.sleep(8)
            (directory / "filler").unlink()
        assert_recovery(federation, baseline_model_bytes)


def test_run_duplicated_and_late_replies_gives_same_model(
    federation, images, baseline_model_bytes, monkeypatch
):
    post, pull, exchange = (
        httpx.AsyncClient.post,
        FlowerTransport._pull_reply,
        FlowerTransport.exchange,
    )
    pull_counter, history, duplicated = itertools.count(), [], []

    async def send_twice(self, call, **options):
        response = await post(self, call, **options)
        if call in ("push-messages", "push-object") and len(duplicated) < 40:
            duplicated.append(await post(self, call, **options))
        return response

    def fail_every_fifth_pull(self, message_id):
        if next(pull_counter) % 5 == 3:
            raise SiteUnreachableError("The reply will come too late.")
        return pull(self, message_id)

    def replay_old_command(self, site, payload, stop):
        history.append(payload)
        if len(history) % 7 == 0:
            exchange(self, site, history[-4], stop)
        return exchange(self, site, payload, stop)

    monkeypatch.setattr(httpx.AsyncClient, "post", send_twice)
    monkeypatch.setattr(FlowerTransport, "_pull_reply", fail_every_fifth_pull)
    monkeypatch.setattr(FlowerTransport, "exchange", replay_old_command)
    federation.init().write_plan(*TASKS, **OPTIONS)
    service = Service(federation.directory, None, RunCallback(), stay=False)
    thread = threading.Thread(target=service.run, daemon=True)
    thread.start()
    federation.wait_for_status("waiting", "invited")
    federation.join("north", images)
    federation.start("north")
    thread.join(600)
    assert duplicated
    assert (federation.coordinator / "model.safetensors").read_bytes() == baseline_model_bytes
