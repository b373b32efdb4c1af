"""Child processes that log to files and never outlive their parent."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from wardround_common.errors import TransportError

LOOPBACK = "127.0.0.1"

# By default, Flower sends telemetry, checks for updates and installs an app's dependencies.
FLOWER_OFFLINE_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_LOG_LEVEL": "WARNING",
}
# For compute processes. Idle OpenMP threads spin only briefly, since long spins slow every process
# when the cores are contended.
COMPUTE_ENVIRONMENT = {"GOMP_SPINCOUNT": "20000"}
# For processes that relay messages: glibc unmaps each chunk of a model as soon as it is freed,
# and allocates the next in huge pages.
RELAY_ENVIRONMENT = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2**20}:glibc.malloc.hugetlb=1"
}


def find_free_ports(count: int) -> list[int]:
    listeners = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


class ChildExitedError(TransportError):
    """A child process exited unexpectedly with `status`."""

    def __init__(self, name: str, status: int, log: Path | None) -> None:
        super().__init__(
            f"{name} exited with status {status}{f'; see {log}' if log else ''}. "
            "Run the same command again to resume."
        )
        self.status = status


@dataclass(frozen=True)
class _Child:
    name: str
    log: Path | None
    process: subprocess.Popen[bytes]


class ProcessGroup:
    """Child processes that are killed when the `with` block ends or this process exits."""

    def __init__(self) -> None:
        self._children: list[_Child] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            with suppress(ProcessLookupError):
                os.killpg(child.process.pid, signal.SIGKILL)
        for child in self._children:
            child.process.communicate()

    def start(
        self,
        name: str,
        target: str,
        arguments: Sequence[object],
        *,
        log: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Run the Python function `target`, given as `module:function`, in a child process.

        Without `log`, the child inherits this process's stdout and stderr.
        """
        # -P keeps the working directory, which is untrusted, off the import path.
        python = [sys.executable, "-P", "-m", "wardround_common.runtime.child_entrypoint"]
        with log.open("wb") if log else nullcontext() as output:
            process = subprocess.Popen(
                [*python, target, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**os.environ, **FLOWER_OFFLINE_ENVIRONMENT, **(environment or {})},
                start_new_session=True,
            )
        self._children.append(_Child(name, log, process))

    @property
    def running(self) -> bool:
        return all(child.process.poll() is None for child in self._children)

    def check(self) -> None:
        """Raise ChildExitedError if a child has exited."""
        for child in self._children:
            if (status := child.process.poll()) is not None:
                raise ChildExitedError(child.name, status, child.log)
