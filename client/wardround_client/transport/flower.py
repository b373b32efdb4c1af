"""The site's side of Flower: a SuperNode, and a worker in place of its SuperExec.

A SuperExec would unpack and run any app that the coordinator sends. The worker never unpacks the
bundle: it passes each message to the installed code, and stays loaded between messages.
"""

import logging
import os
import secrets
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import NoReturn, Self
from zipfile import ZipFile

import httpx
from flwr.app import Message
from flwr.common.constant import SubStatus
from flwr.supercore.constant import TaskType
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.cli import flower_supernode
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from wardround_client.config import SiteDirectory
from wardround_client.transport.node_state import install_blocking_state
from wardround_common.io.atomic_write import write_private_file
from wardround_common.protocol import flower_adapter
from wardround_common.runtime.health import make_health_arguments
from wardround_common.runtime.processes import (
    LOOPBACK,
    RELAY_ENVIRONMENT,
    ProcessGroup,
    find_free_ports,
)
from wardround_common.runtime.tuning import collect_message_garbage

logger = logging.getLogger(__name__)

_RECONNECT_INTERVAL_S = 0.3
_ALLOWED_BUNDLE_FILES = {"pyproject.toml", ".info/CONTENT"}

PayloadHandler = Callable[[bytes, str | None], bytes]
"""Takes a packed command and, if it must be refused, the reason. Returns the packed reply."""


@dataclass(frozen=True)
class SuperNode:
    """A site's SuperNode. Its worker reaches it on the loopback port `port`."""

    directory: SiteDirectory
    port: int

    @classmethod
    def create(cls, directory: SiteDirectory, port: int | None = None) -> Self:
        """Write a new secret for the SuperNode and its worker to share."""
        node = cls(directory, port or find_free_ports(1)[0])
        write_private_file(node._secret_path, secrets.token_bytes(32))
        return node

    @property
    def log_path(self) -> Path:
        return self.directory.flower / "supernode.log"

    @property
    def _secret_path(self) -> Path:
        return self.directory.flower / "worker.secret"

    def start(self, processes: ProcessGroup, address: str, proxy: str | None) -> None:
        """Start the SuperNode, which connects to the coordinator's gateway at `address`."""
        processes.start(
            f"The SuperNode of {self.directory.root}",
            f"{__name__}:run_supernode",
            [
                *self._build_arguments(address),
                *make_health_arguments(self.directory.flower, *find_free_ports(1)),
            ],
            log=self.log_path,
            environment=self._build_environment(proxy) | RELAY_ENVIRONMENT,
        )

    def run_in_process(self, address: str) -> None:
        """Run the SuperNode in this process, which must have been forked for it."""
        sys.argv[1:] = self._build_arguments(address)
        os.environ.update(self._build_environment(None))
        with self.log_path.open("wb") as log_file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log_file.fileno(), stream.fileno())
        run_supernode()

    def serve_messages(self, handler: PayloadHandler) -> NoReturn:
        """Run the worker's loop: answer each message of the SuperNode with `handler`."""
        os.environ["no_proxy"] = "*"  # The worker connects only to its SuperNode.
        # This is plain HTTP on loopback: `verify=False` only skips loading the system's CAs.
        source = flower_adapter.TaskSource(
            f"http://{LOOPBACK}:{self.port}", self._secret_path.read_bytes(), verify=False
        )
        while True:
            try:
                token = source.acquire_task(TaskType.CLIENT_APP)
            except httpx.HTTPError:  # The SuperNode is starting or restarting.
                time.sleep(_RECONNECT_INTERVAL_S)
                continue
            if not token:
                continue
            try:
                with source.open_task(token) as client:
                    _handle_message(client, handler)
            except (httpx.HTTPError, *flower_adapter.TRANSFER_ERRORS) as error:
                logger.warning("A transfer failed, and the coordinator will retry it: %r", error)
            collect_message_garbage()

    def _build_arguments(self, address: str) -> list[str]:
        arguments = [
            *("--superlink", address, "--root-certificates", self.directory.authority),
            *("--auth-supernode-private-key", self.directory.key, "--isolation", "process"),
            *("--host", LOOPBACK, "--port", self.port),
            *("--superexec-auth-secret-file", self._secret_path),
        ]
        return list(map(str, arguments))

    def _build_environment(self, proxy: str | None) -> dict[str, str]:
        # An empty lower-case variable also overrides the upper-case one.
        proxies = {"https_proxy": proxy or "", "http_proxy": "", "all_proxy": "", "no_proxy": ""}
        return {"FLWR_HOME": str(self.directory.flower / "home"), **proxies}


def run_supernode() -> None:
    """Run Flower's SuperNode, restricted to its coordinator because it follows redirects."""
    options = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    peer = httpx.URL(os.environ["https_proxy"] or f"https://{options['--superlink']}")
    allowed_addresses = [
        (peer.host, peer.port or {"http": 80, "https": 443}[peer.scheme]),
        (LOOPBACK, int(options["--port"])),
    ]

    def reject_other_addresses(event: str, arguments: tuple[object, ...]) -> None:
        if event == "socket.getaddrinfo" and arguments[:2] not in allowed_addresses:
            raise PermissionError(f"a site may connect only to its coordinator: {arguments[:2]}")

    sys.addaudithook(reject_other_addresses)
    install_blocking_state()
    try:
        flower_supernode()
    except Exception:
        traceback.print_exc()
    finally:
        # Its server thread would keep the process alive, and the site offline. It returns after an
        # error that it does not retry, and raises if a second 401 interrupts its own exit.
        os._exit(1)


def _handle_message(client: RuntimeHttpClient, handler: PayloadHandler) -> None:
    with flower_adapter.send_heartbeats(client):
        message, context, _, bundle = pull_task_input(client)
        with ZipFile(BytesIO(bundle.content)) as archive:
            has_code = not set(archive.namelist()) <= _ALLOWED_BUNDLE_FILES
        refusal = "It was sent a bundle with code, and runs only installed code."
        reply = handler(flower_adapter.join_payload(message.content), refusal if has_code else None)
        content = flower_adapter.split_payload(reply)
        push_message(client, Message(content, reply_to=message), context)
    push_task_output(client, context, SubStatus.COMPLETED, "")
