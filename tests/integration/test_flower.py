"""Real Flower processes, started by the real command."""

import signal
import subprocess
import sys

import psutil
import pytest

from support.federation import inject_upload_failure
from support.samples import TINY_OPTIONS, run_simulation, wait_until
from wardround_server.identity.membership import Membership
from wardround_server.storage.ledger import Ledger

TASKS, EPOCHS = "a,b/c,d", 60


@pytest.fixture
def start_simulation(images, tmp_path):
    started = []

    def start_process(epochs=EPOCHS, tasks=TASKS):
        options = ["--tasks", tasks, *TINY_OPTIONS, "--epochs", str(epochs), "--no-gate"]
        command = [sys.executable, "-m", "wardround", "simulate", images, *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(psutil.Popen([*command, "--out", tmp_path], **pipes))
        return started[-1]

    yield start_process
    for process in started:
        if process.poll() is None:
            process.kill()


@pytest.fixture(scope="module")
def in_process_model(images, tmp_path_factory):
    run = run_simulation(
        images, tmp_path_factory.mktemp("run"), tasks=TASKS, epochs=EPOCHS, gate=False
    )
    return run.model_path.read_bytes()


def wait_for_training(process, directory, site):
    wait_until(lambda: list(directory.glob(f"sites/{site}/cache/checkpoints/*.checkpoint")))
    descendants = process.children(recursive=True)
    # The SuperLink, the workers' parent, and a SuperNode and a worker for each site.
    assert len(descendants) == 6
    return descendants


def wait_for_exit(descendants):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(has_exited, descendants)), 10)


def test_simulate_over_flower_matches_in_process_model(
    start_simulation, tmp_path, in_process_model
):
    process = start_simulation()
    descendants = wait_for_training(process, tmp_path, "site-1")
    sockets = [s for member in [process, *descendants] for s in member.net_connections()]
    hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert hosts == {"127.0.0.1"}
    output, _ = process.communicate(timeout=200)
    assert process.returncode == 0, output
    assert wait_for_exit(descendants)
    assert (tmp_path / "model.safetensors").read_bytes() == in_process_model


@pytest.mark.faults
def test_simulate_killed_during_task_leaves_no_process_and_resumes(
    start_simulation, tmp_path, in_process_model
):
    process = start_simulation()
    descendants = wait_for_training(process, tmp_path, "site-2")
    process.kill()
    assert wait_for_exit(descendants)
    assert len(Ledger(tmp_path).read_tasks()) == 1
    public_keys = Membership(Ledger(tmp_path)).list_public_keys()
    output, _ = start_simulation().communicate(timeout=200)
    assert list(public_keys) == ["site-1", "site-2"]
    assert Membership(Ledger(tmp_path)).list_public_keys() == public_keys
    assert "1 of 2 tasks" in output
    assert (tmp_path / "model.safetensors").read_bytes() == in_process_model


@pytest.mark.faults
@pytest.mark.parametrize("fault", ["ctrl-c", "worker"])
def test_simulate_interrupt_or_crash_stops_all_processes_without_traceback(
    start_simulation, tmp_path, fault
):
    process = start_simulation(epochs=10_000)
    descendants = wait_for_training(process, tmp_path, "site-1")
    if fault == "ctrl-c":
        process.send_signal(signal.SIGINT)
    else:
        next(member for member in descendants if member.ppid() != process.pid).kill()
    output, _ = process.communicate(timeout=30)
    assert (process.returncode != 0, "Traceback" in output) == (True, False)
    assert "same command again" in output
    assert wait_for_exit(descendants)


@pytest.mark.faults
def test_simulate_stalled_upload_is_retried(start_simulation, tmp_path_factory, monkeypatch):
    inject_upload_failure(tmp_path_factory.mktemp("hook") / "path", monkeypatch)
    process = start_simulation(epochs=1, tasks="a,b")
    output, _ = process.communicate(timeout=300)
    assert (process.returncode, "A transfer stalled" in output) == (0, True), output
