"""The coordinator's side of Flower: a SuperLink on loopback, and one disposable run on it.

This process acquires the run's ServerApp task itself, so the coordinator shares a process with the
gateway and loads once. The SuperLink keeps its state in memory: only the ledger is persistent.
"""

import logging
import os
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
from flwr.app import Message, Metadata
from flwr.app.message import make_message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import run_from_proto
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.fleet_pb2 import DeactivateNodeRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest, PullTaskInputRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.superlink.grid import HttpGrid

from wardround_common.errors import TransportError
from wardround_common.io.atomic_write import write_private_file
from wardround_common.io.hashing import hash_bytes
from wardround_common.protocol import flower_adapter
from wardround_common.runtime import allocator
from wardround_common.runtime.health import make_health_arguments
from wardround_common.runtime.processes import (
    LOOPBACK,
    RELAY_ENVIRONMENT,
    ProcessGroup,
    find_free_ports,
)
from wardround_common.runtime.tuning import collect_message_garbage
from wardround_server import http_server
from wardround_server.identity.certificates import Certificates
from wardround_server.identity.membership import Membership
from wardround_server.reporting.contact_log import SITE_TIMEOUT_S, ContactLog
from wardround_server.transport.gateway import Gateway, limit_send_buffer
from wardround_server.transport.site_client import SiteUnreachableError

logger = logging.getLogger(__name__)

# A stalled SuperNode exits at its next heartbeat, so the retry reaches it within 2 minutes.
STALL_TIMEOUT_S = 75
_STARTUP_TIMEOUT_S = 120
_STOP_GRACE_S = 6
_MESSAGE_TTL_S = 12 * 3600

# A run needs an app bundle. This one contains no code, and a site refuses one that does.
BUNDLE: dict[str, bytes | Path] = {
    "pyproject.toml": b"""
[project]
name = "wardround"
version = "1.0.0"
[tool.flwr.app]
publisher = "wardround"
[tool.flwr.app.components]
serverapp = "installed:coordinator"
clientapp = "installed:site"
"""
}


class SuperLinkUnavailableError(TransportError):
    def __init__(self) -> None:
        super().__init__("The SuperLink stopped responding. Run the same command again to resume.")


class _RegisteredNode(NamedTuple):
    public_key: str
    node_id: int


class FlowerTransport:
    """Sends commands to sites as Flower messages."""

    poll_wait_s = 5.0

    def __init__(
        self,
        directory: Path,
        certificates: Certificates,
        membership: Membership,
        processes: ProcessGroup,
        contacts: ContactLog,
        *,
        max_concurrent_transfers: int = 8,
    ) -> None:
        """Start the SuperLink in `processes`, with its files in `directory`."""
        _exclude_loopback_from_proxy()
        allocator.release_freed_memory()
        port, health_port = find_free_ports(2)
        self.url = f"https://{LOOPBACK}:{port}"
        self.max_concurrent_transfers = max_concurrent_transfers
        self._certificates, self._membership, self._processes = certificates, membership, processes
        self._ssl_context = ssl.create_default_context(cafile=certificates.authority_path)
        self._secret = secrets.token_bytes(32)
        self._nodes: dict[str, _RegisteredNode] = {}
        self._registration_lock = threading.Lock()
        self.contacts = contacts
        contacts.clear()  # No node is registered with the new SuperLink.
        self._gateway = Gateway(
            self.url, self._ssl_context, membership, contacts, self._register_node
        )
        secret_path = directory / "runtime.secret"
        write_private_file(secret_path, self._secret)
        arguments = [
            *("--host", LOOPBACK, "--port", port, "--enable-supernode-auth"),
            *("--ssl-ca-certfile", certificates.authority_path),
            *("--ssl-certfile", certificates.certificate_path),
            *("--ssl-keyfile", certificates.key_path),
            *("--isolation", "process", "--superexec-auth-secret-file", secret_path),
            *make_health_arguments(directory, health_port),
        ]
        processes.start(
            "The SuperLink",
            "flwr.superlink.cli:flower_superlink",
            arguments,
            log=directory / "superlink.log",
            environment={"FLWR_HOME": str(directory / "home"), **RELAY_ENVIRONMENT},
        )

    @contextmanager
    def serve_sites(self, listener: socket.socket) -> Iterator[None]:
        """Start the Flower run, and serve the gateway on `listener` within the block."""
        self._wait_for_superlink()
        with ExitStack() as stack:
            self._control = stack.enter_context(
                ControlHttpClient(self.url, verify=self._ssl_context)
            )
            try:
                self._start_run(stack)
            except httpx.HTTPError as error:
                raise SuperLinkUnavailableError from error
            limit_send_buffer(listener)
            stack.enter_context(
                http_server.serve_app(self._gateway.app, listener, self._certificates)
            )
            # No site has had time to call before this.
            self._connect_deadline = time.monotonic() + SITE_TIMEOUT_S / 2
            logger.debug("The SuperLink is at %s.", self.url)
            yield

    def exchange(self, site: str, payload: bytes, stop: threading.Event) -> bytes:
        while not self._is_connected(site) and time.monotonic() < self._connect_deadline:
            self._processes.check()
            if self._membership.list_statuses().get(site) != "enrolled" or stop.wait(0.1):
                break
        self._check_connection(site)
        try:
            message = self._build_message(self._nodes[site].node_id, payload)
            (message_id,) = self._grid.push_messages([message])
            del message  # It holds a copy of the payload.
            self._wait_until_idle(site, stop)
            reply = self._pull_reply(message_id)
        except flower_adapter.TRANSFER_ERRORS as error:
            raise SiteUnreachableError("A transfer was interrupted. Retrying it.") from error
        except httpx.HTTPError as error:
            self._processes.check()
            raise SuperLinkUnavailableError from error
        if len(payload) + len(reply) > flower_adapter.CHUNK_BYTES:
            collect_message_garbage()
            allocator.release_freed_memory()
        return reply

    def _wait_until_idle(self, site: str, stop: threading.Event) -> None:
        """Wait until the site has answered or lost the message that was just pushed."""
        monitor, push_time = self._gateway.get_monitor(site), time.monotonic()
        self._gateway.notify_site(site)
        stop_deadline = float("inf")
        while not monitor.wait_until_idle(push_time, 0.5):
            self._check_connection(site)
            now = time.monotonic()
            if stop.is_set():
                stop_deadline = min(stop_deadline, now + _STOP_GRACE_S)
            if now > stop_deadline:
                raise SiteUnreachableError("It did not reply before the run stopped.")
            if now > max(push_time, monitor.last_progress_time) + STALL_TIMEOUT_S:
                # A SuperNode waits forever for a reply that its worker failed to hand over.
                monitor.must_reconnect = True
                raise SiteUnreachableError(
                    f"A transfer stalled: it is connected, but no data moved for "
                    f"{STALL_TIMEOUT_S} s. Reconnecting it and retrying. If this persists, "
                    "restart the site."
                )

    def _is_connected(self, site: str) -> bool:
        return (
            self.contacts.is_online(site)
            and self._membership.find_site(self._nodes[site].public_key) == site
        )

    def _check_connection(self, site: str) -> None:
        self._processes.check()
        if not self._is_connected(site):
            raise SiteUnreachableError(self._membership.describe_absence(site))
        if self._gateway.get_monitor(site).has_duplicate():
            raise SiteUnreachableError(
                "Two processes are connected with its key: a copy of its site directory is "
                "running beside the original. Stop one of them. If the site runs only one, "
                "run: wardround coordinator revoke"
            )

    def _register_node(self, site: str, public_key: str) -> bytes:
        # A site is identified by the node id assigned here, never by a name that it claims.
        with self._registration_lock:
            if site not in self._nodes or self._nodes[site].public_key != public_key:
                request = RegisterNodeRequest(public_key=public_key.encode())
                node_id = self._control.RegisterNode(request).node_id
                self._nodes[site] = _RegisteredNode(public_key, node_id)
        return bytes(DeactivateNodeRequest(node_id=self._nodes[site].node_id).SerializeToString())

    def _wait_for_superlink(self) -> None:
        deadline = time.monotonic() + _STARTUP_TIMEOUT_S
        while time.monotonic() < deadline:
            self._processes.check()
            with suppress(httpx.TransportError):
                httpx.get(self.url, verify=self._ssl_context, trust_env=False)
                return
            time.sleep(0.1)
        raise SuperLinkUnavailableError

    def _start_run(self, stack: ExitStack) -> None:
        bundle, _ = build_fab_from_files(BUNDLE)
        self._control.StartRun(
            StartRunRequest(fab=Fab(hash_str=hash_bytes(bundle), content=bundle))
        )
        source = flower_adapter.TaskSource(self.url, self._secret, self._ssl_context)
        with closing(source):
            token = source.acquire_task(TaskType.SERVER_APP)
        self._runtime = stack.enter_context(source.open_task(token))
        self._task = self._runtime.PullTaskInput(PullTaskInputRequest())
        stack.enter_context(flower_adapter.send_heartbeats(self._runtime))
        self._grid = HttpGrid(token=token)
        self._grid.set_run(run_from_proto(self._task.run))
        # The grid's own client retries forever, and handles a 401 by interrupting the process.
        self._grid._client = self._runtime

    def _build_message(self, node_id: int, payload: bytes) -> Message:
        metadata = Metadata(
            run_id=self._task.run.run_id,
            message_id="",
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=node_id,
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=_MESSAGE_TTL_S,
            message_type="query",
            src_task_id=self._task.task_id,
        )
        return make_message(metadata, flower_adapter.split_payload(payload))

    def _pull_reply(self, message_id: str) -> bytes:
        """Replace the grid's `pull_messages`, which would keep waiting for an aborted upload."""
        client, node, run_id = self._runtime, self._grid.node, self._task.run.run_id
        pulled = client.PullMessages(PullAppMessagesRequest(message_ids=[message_id]))
        for header, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            if header.metadata.reply_to_message_id == message_id:
                reply = pull_and_inflate_object_from_tree(
                    tree,
                    make_pull_object_fn_protobuf(client.PullObject, node, run_id),
                    make_confirm_message_received_fn_protobuf(
                        client.ConfirmMessageReceived, node, run_id
                    ),
                    return_type=Message,
                    max_tries_per_object=1,  # Flower would retry for up to two hours.
                )
                if reply.has_content():
                    return flower_adapter.join_payload(reply.content)
        raise SiteUnreachableError("A message was lost. Retrying it.")


def _exclude_loopback_from_proxy() -> None:
    """Flower's clients obey the proxy variables, and have no option to ignore them."""
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if bypassed != "*" and LOOPBACK not in bypassed.split(","):
        os.environ["no_proxy"] = f"{bypassed},{LOOPBACK}".lstrip(",")
