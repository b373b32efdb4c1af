"""`coordinator start`: serve the sites, run the plan, and apply the operator's commands."""

import errno
import json
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from wardround_common.errors import WardroundError, format_list
from wardround_common.io.locks import lock_directory
from wardround_common.plan import make_plan, read_plan_file
from wardround_common.runtime.processes import ChildExitedError, ProcessGroup
from wardround_server import http_server
from wardround_server.cancellation import CancellationToken
from wardround_server.directory import CoordinatorDirectory
from wardround_server.identity.membership import Membership
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.reporting.contact_log import ContactLog
from wardround_server.reporting.results import Results
from wardround_server.reporting.status import State
from wardround_server.reporting.status_tracker import StatusTracker
from wardround_server.storage.ledger import LedgerUnwritableError
from wardround_server.transport.flower import FlowerTransport, SuperLinkUnavailableError
from wardround_server.transport.site_client import Transport
from wardround_server.workflow import changes
from wardround_server.workflow.class_counter import serve_class_counts
from wardround_server.workflow.contribution_check import ContributionRejectedError
from wardround_server.workflow.coordinator import run_plan

logger = logging.getLogger(__name__)

_FAILURE_RETRY_S = 60
_DISK_RETRY_S = 5
_IDLE_POLL_S = 0.5
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class RunCancelledError(WardroundError):
    """The operator ran `coordinator cancel`."""


class _ControlStateChangedError(Exception):
    pass


class _CertificateChangedError(Exception):
    pass


@dataclass(frozen=True)
class _ControlState:
    """What the operator has set. Any change interrupts the run, which then resumes under it."""

    hold: str | None
    retired: frozenset[str]
    plan_mtime_ns: int | None
    has_queued_change: bool


class Service:
    def __init__(
        self,
        directory: CoordinatorDirectory,
        plan_file: Path | None,
        callback: RunCallback,
        *,
        stay: bool,
    ) -> None:
        """With `stay`, keep serving after the plan ends, retry failures and reload plan edits."""
        self._directory, self._plan_file, self._stay = directory, plan_file, stay
        self._ledger = directory.ledger
        self._membership = Membership(self._ledger)
        self._contacts = ContactLog()
        self._tracker = StatusTracker(self._ledger, callback, self._contacts)
        self._checked_mtime_ns: int | None = None
        self._valid_mtime_ns: int | None = None

    def run(self) -> Results:
        if (plan_keys := self._read_plan_keys()) is not None:
            make_plan(plan_keys)  # Reject an invalid plan before anything starts.
        config = self._directory.config
        with (
            lock_directory(self._directory.root),
            http_server.open_listener(config.listen, "listen in coordinator.toml") as listener,
        ):
            self._ledger.migrate()
            with self._tracker:
                if self._ledger.get_note("hold") == "cancelled":
                    self._ledger.set_note("hold", None)
                self._tracker.on_event(f"Serving sites at {config.address}.")
                if unconfirmed := list(self._membership.list_public_keys("unconfirmed")):
                    self._tracker.on_event(
                        f"The restored keys of {format_list(unconfirmed)} are refused until you "
                        f"run: wardround coordinator confirm {self._directory.root}"
                    )
                return self._serve_with_restarts(listener)

    def _serve_with_restarts(self, listener: socket.socket) -> Results:
        while True:
            try:
                return self._serve_with_superlink(listener)
            except (ChildExitedError, SuperLinkUnavailableError):
                logger.warning("The SuperLink failed.", exc_info=True)
                self._tracker.on_event("The SuperLink stopped. Restarting it.")
                time.sleep(1)
            except _CertificateChangedError:
                self._tracker.on_event("Restarting the gateway with a renewed certificate.")
            except (LedgerUnwritableError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in _DISK_FULL_ERRNOS:
                    raise
                detail = "The coordinator's disk is full or not writable. Free some space."
                self._set_idle_status("waiting", detail)
                time.sleep(_DISK_RETRY_S)

    def _serve_with_superlink(self, listener: socket.socket) -> Results:
        certificates = self._directory.certificates
        if certificates.needs_renewal():
            self._directory.renew()
        certificate = certificates.certificate_path.read_bytes()

        def check_certificate() -> None:
            is_replaced = certificates.certificate_path.read_bytes() != certificate
            if is_replaced or certificates.needs_renewal():
                raise _CertificateChangedError

        with ProcessGroup() as processes:
            flower_directory = self._directory.root.absolute() / "flower"
            transport = FlowerTransport(
                flower_directory, certificates, self._membership, processes, self._contacts
            )
            with (
                transport.serve_sites(listener),
                serve_class_counts(self._ledger, transport) as shared,
            ):
                while True:
                    if description := changes.apply_queued_change(self._ledger):
                        self._tracker.on_change(description)
                    if (state := self._read_control_state()).has_queued_change:
                        continue
                    cancellation = CancellationToken(
                        processes.check,
                        check_certificate,
                        partial(self._check_control_state, state),
                    )
                    with suppress(_ControlStateChangedError):
                        if results := self._apply_control_state(state, shared, cancellation):
                            return results

    def _apply_control_state(
        self, state: _ControlState, transport: Transport, cancellation: CancellationToken
    ) -> Results | None:
        """Return the results if the service should exit, or None if it should run again."""
        plan_mtime_ns = self._get_plan_mtime_ns()

        def has_plan_changed() -> bool:
            return self._get_plan_mtime_ns() != plan_mtime_ns

        try:
            if state.hold == "cancelled":
                raise RunCancelledError(
                    "The operator cancelled the run. To resume, run: wardround coordinator start"
                )
            if state.hold == "paused":
                detail = "Paused. To resume, run: wardround coordinator resume"
                self._set_idle_status("waiting", detail)
            elif (plan_keys := self._read_plan_keys()) is None:
                detail = f"Sites can join. To start a run, write {self._directory.plan}."
                self._set_idle_status("waiting", detail)
            else:
                plan = make_plan(plan_keys)
                self._ledger.set_note("plan", json.dumps(plan_keys, default=str))
                results = run_plan(
                    plan,
                    self._ledger,
                    transport,
                    self._tracker,
                    is_deployment=True,
                    retired=state.retired,
                    cancellation=cancellation,
                )
                if not self._stay and not has_plan_changed():
                    return results
        except (ChildExitedError, SuperLinkUnavailableError, LedgerUnwritableError):
            raise
        except ContributionRejectedError as error:
            self._set_idle_status("waiting", self._describe_choices(error))
            _wait_until(
                lambda: has_plan_changed() or not changes.read_rejection(self._ledger), cancellation
            )
        except WardroundError as error:
            if not self._stay:
                raise
            self._set_idle_status("failed", str(error))
            retry_time = time.monotonic() + _FAILURE_RETRY_S
            _wait_until(lambda: has_plan_changed() or time.monotonic() > retry_time, cancellation)
        else:
            _wait_until(has_plan_changed, cancellation)
        return None

    def _describe_choices(self, error: ContributionRejectedError) -> str:
        command, root = "wardround coordinator", self._directory.root
        return (
            f"{error}\nTask {error.task_number} is not committed, and waits for your decision.\n"
            f"To continue without it: {command} skip {root}\n"
            f"To commit it as it is: {command} accept {root}\n"
            f"To check it again once {error.site} has fixed its labels: {command} resume {root}"
        )

    def _set_idle_status(self, state: State, detail: str) -> None:
        self._tracker.set_run_state(state, detail, notify=True)

    def _check_control_state(self, expected: _ControlState) -> None:
        if self._read_control_state() != expected:
            raise _ControlStateChangedError

    def _read_control_state(self) -> _ControlState:
        # Only a valid edit interrupts a run, because the file may be partly written.
        if self._stay and self._checked_mtime_ns != (mtime_ns := self._get_plan_mtime_ns()):
            self._checked_mtime_ns = mtime_ns
            with suppress(WardroundError):
                make_plan(self._read_plan_keys() or {})
                self._valid_mtime_ns = mtime_ns
        return _ControlState(
            self._ledger.get_note("hold"),
            self._membership.list_retired(),
            self._valid_mtime_ns,
            bool(self._ledger.get_note("change")),
        )

    def _get_plan_mtime_ns(self) -> int | None:
        path = self._plan_file or self._directory.plan
        return path.stat().st_mtime_ns if path.exists() else None

    def _read_plan_keys(self) -> dict[str, Any] | None:
        """Read `plan_file`, else the directory's plan.toml, else the last plan that was run."""
        if self._plan_file or self._directory.plan.exists():
            return read_plan_file(self._plan_file or self._directory.plan)
        plan_keys: dict[str, Any] | None = json.loads(self._ledger.get_note("plan") or "null")
        return plan_keys


def _wait_until(condition: Callable[[], bool], cancellation: CancellationToken) -> None:
    while not condition():
        cancellation.raise_if_cancelled()
        time.sleep(_IDLE_POLL_S)
