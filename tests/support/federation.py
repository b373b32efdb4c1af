"""A federation of real processes on loopback, driven through the command line."""

import json
import selectors
import socket
import socketserver
import ssl
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import tomli_w
from typer.testing import CliRunner

from support.samples import TINY, make_plan_keys, wait_until
from wardround import cli
from wardround_client.config import SiteDirectory
from wardround_client.transport import enrolment
from wardround_common.io.toml_io import write_record
from wardround_common.runtime.processes import find_free_ports
from wardround_server.directory import CoordinatorDirectory
from wardround_server.reporting.status import read_status

LOOPBACK = "127.0.0.1"
_FAIL_FIRST_UPLOAD = """
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from flwr.supernode.runtime import run_clientapp

push_objects = run_clientapp.push_objects

def fail_first_upload(objects, *arguments, **options):
    if sum(len(item.deflate()) for item in objects.values()) > 500_000:
        run_clientapp.push_objects = push_objects
        raise ObjectPushError("object", 0, "session")
    push_objects(objects, *arguments, **options)

run_clientapp.push_objects = fail_first_upload
"""


def inject_upload_failure(directory, monkeypatch):
    """Make each worker that starts from now on fail to pass its first model to its SuperNode."""
    directory.mkdir()
    is_worker = "any(name in str(sys.orig_argv) for name in ('run_worker', 'forked_sites'))"
    code = f"import sys\nif {is_worker}: exec({_FAIL_FIRST_UPLOAD!r}, {{}})"
    (directory / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=":")


class Relay(socketserver.ThreadingTCPServer):
    """A TCP relay between the sites and the coordinator. It also accepts CONNECT, like a proxy."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__((LOOPBACK, 0), _RelayHandler)
        self.port, self.target_port = self.server_address[1], target_port
        self.forwarding = threading.Event()
        self.forwarding.set()
        self.bytes_per_s = None
        self.tunnels, self._stall_direction = [], None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stall_transfer(self, direction):
        """Block all traffic partway through the next model sent in `direction`: up or down."""
        self._stall_direction, self._transferred_bytes, self.stalled = (
            direction,
            0,
            threading.Event(),
        )

    def wait_to_forward(self, direction, size):
        if direction == self._stall_direction:
            self._transferred_bytes += size if size > 8000 else 0
            if self._transferred_bytes > 500_000:
                self._stall_direction = None
                self.forwarding.clear()
                self.stalled.set()
        self.forwarding.wait()
        if self.bytes_per_s:  # Per connection.
            time.sleep(size / self.bytes_per_s)


class _RelayHandler(socketserver.BaseRequestHandler):
    def handle(self):
        site, relay = self.request, self.server
        with suppress(OSError), socket.create_connection((LOOPBACK, relay.target_port)) as upstream:
            # Like a link, and unlike a loopback socket, it buffers little.
            upstream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
            if site.recv(7, socket.MSG_PEEK) == b"CONNECT":
                relay.tunnels.append(site.recv(4096).split()[1].decode())
                site.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with selectors.DefaultSelector() as selector:
                selector.register(site, selectors.EVENT_READ, (upstream, "up"))
                selector.register(upstream, selectors.EVENT_READ, (site, "down"))
                while True:
                    for key, _ in selector.select():
                        if not (data := key.fileobj.recv(65536)):
                            return
                        relay.wait_to_forward(key.data[1], len(data))
                        key.data[0].sendall(data)


class Federation:
    def __init__(self, root):
        self.root, self.processes = root, {}
        (self.port,) = find_free_ports(1)
        self.relay = Relay(self.port)
        self.coordinator = root / "coordinator"

    def init(self):
        self.directory = CoordinatorDirectory.create(
            self.coordinator, f"{LOOPBACK}:{self.relay.port}"
        )
        config = self.directory.config.model_copy(update={"listen": f"{LOOPBACK}:{self.port}"})
        write_record(config, self.coordinator / "coordinator.toml")
        return self

    def write_plan(self, *tasks, **keys):
        self.directory.plan.write_text(tomli_w.dumps(make_plan_keys(*tasks, **{**TINY, **keys})))

    def invite(self, site, lifetime=timedelta(hours=1)):
        path = self.root / f"{site}.invitation"
        path.unlink(missing_ok=True)
        self.directory.invite(site, path, lifetime)
        return path

    def join(self, site, data, proxy=None):
        directory = SiteDirectory(self.root / site)
        enrolment.join_federation(
            self.invite(site), directory, data, proxy=proxy, ignore_patient_ids=True
        )
        return directory

    def start(self, name, *options, program=("-m", "wardround")):
        role = "coordinator" if name == "coordinator" else "site"
        directory = self.coordinator if name == "coordinator" else self.root / name
        with (self.root / f"{name}.out").open("ab") as output:
            command = [sys.executable, *program, role, "start", directory, *options]
            self.processes[name] = psutil.Popen(command, stdout=output, stderr=output)
        if name == "coordinator":
            wait_until(self._is_serving_or_exited)
        return self.processes[name]

    def find_child(self, name, entry_point):
        children = self.processes[name].children()
        return next(child for child in children if entry_point in " ".join(child.cmdline()[:6]))

    def read_output(self, name):
        return (self.root / f"{name}.out").read_text()

    def get_status(self):
        return read_status(self.coordinator)

    def wait_for_status(self, state, text="", timeout_s=120):
        def get_matching_status():
            status = self.get_status()
            return status.state == state and text in status.detail and status

        return wait_until(get_matching_status, timeout_s)

    def run_command(self, *arguments):
        """Run the command line in this process, from a fixture of any scope."""
        return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)

    def finish(self, timeout_s=300):
        assert self.processes["coordinator"].wait(timeout_s) == 0, self.read_output("coordinator")
        return (self.coordinator / "model.safetensors").read_bytes()

    def read_audit_log(self, site):
        return list(map(json.loads, (self.root / site / "audit.jsonl").read_text().splitlines()))

    def close(self):
        for process in self.processes.values():
            if process.poll() is None:
                process.kill()
                process.wait()
        self.relay.forwarding.set()
        self.relay.shutdown()
        self.relay.server_close()

    def _is_serving_or_exited(self):
        # The port accepts connections before the SuperLink is up, but completes no handshake.
        with suppress(OSError):
            return ssl.get_server_certificate((LOOPBACK, self.port), timeout=5)
        return self.processes["coordinator"].poll() is not None
