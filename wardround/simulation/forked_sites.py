"""A SuperNode and a worker process per simulated site, forked so that they share their imports."""

import multiprocessing
import multiprocessing.connection
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path

from wardround_client.config import SiteDirectory
from wardround_client.supervisor import run_worker
from wardround_client.transport.flower import SuperNode
from wardround_common.runtime.child_entrypoint import freeze_imports

_CORES_PER_JOB = 4
# A SuperNode that exits sooner has failed to start, and would fail again.
_MIN_RESTART_INTERVAL_S = 60
_FORK_CONTEXT = multiprocessing.get_context("fork")


def main() -> None:
    """Arguments: the gateway's address, then each site's directory and port.

    Restarts a SuperNode that the gateway disconnects after a stalled transfer. Exits as soon as
    any process ends in another way.
    """
    address, *site_arguments = sys.argv[1:]
    nodes = [
        SuperNode(SiteDirectory(Path(root)), int(port))
        for root, port in zip(site_arguments[::2], site_arguments[1::2], strict=True)
    ]
    supernodes = {node: _fork_process(node.run_in_process, address) for node in nodes}
    start_times = dict.fromkeys(nodes, time.monotonic())
    with freeze_imports():
        import_module("wardround_client.worker.command_handler")
    # More concurrent jobs would use more memory, and finish no sooner.
    job_lock = _FORK_CONTEXT.Semaphore(max(1, (os.cpu_count() or 1) // _CORES_PER_JOB))
    workers = [_fork_process(run_worker, node.directory, node.port, job_lock) for node in nodes]
    while all(worker.is_alive() for worker in workers):
        for node, process in supernodes.items():
            if (exit_code := process.exitcode) is not None:
                if exit_code < 0 or time.monotonic() < start_times[node] + _MIN_RESTART_INTERVAL_S:
                    os._exit(1)
                supernodes[node] = _fork_process(node.run_in_process, address)
                start_times[node] = time.monotonic()
        multiprocessing.connection.wait([p.sentinel for p in (*workers, *supernodes.values())])
    os._exit(1)


def _fork_process(target: Callable[..., None], *arguments: object) -> BaseProcess:
    process = _FORK_CONTEXT.Process(target=target, args=arguments)
    process.start()
    return process
