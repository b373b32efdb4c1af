"""Measure the wall time and peak memory of a command."""

import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

# Reading PSS walks every page table, so the sampling interval grows with a sample's CPU time.
_MAX_CPU_SHARE = 0.02
_MIN_INTERVAL_S = 0.25


def measure_command(command: Sequence[Any], **options: Any) -> tuple[float, float]:
    """Return the wall time in seconds and the peak PSS in GB, summed over the process tree.

    `options` are passed to `Popen`. A daemon is counted only if `command` has its own PID
    namespace, which keeps the daemon in the tree.
    """
    start_time, samples, finished = time.monotonic(), [0], threading.Event()
    process = subprocess.Popen(command, **{"stdout": subprocess.DEVNULL, **options})
    root = psutil.Process(process.pid)

    def sample_memory() -> None:
        interval = _MIN_INTERVAL_S
        while not finished.wait(interval):
            cpu_start = time.thread_time()
            samples.append(_sum_process_tree_pss(root))
            interval = max(_MIN_INTERVAL_S, (time.thread_time() - cpu_start) / _MAX_CPU_SHARE)

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        status = process.wait()
    finally:
        finished.set()
        process.kill()  # The process is still running only after an interrupt.
    if status:
        log_path = getattr(options.get("stdout"), "name", None)
        message = f"Exit status {status}, expected 0: {' '.join(map(str, command))}"
        sys.exit(message + (f"\nSee {log_path}." if log_path else ""))
    return time.monotonic() - start_time, max(samples) / 1e9


def _sum_process_tree_pss(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):  # An exited process must not discard the whole sample.
                total += process.memory_full_info().pss
    return total
