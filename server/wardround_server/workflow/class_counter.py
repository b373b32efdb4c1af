"""`coordinator inventory`: ask the sites for class counts, beside any run in progress."""

import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from wardround_common.errors import ConfigError, WardroundError, format_validation_error
from wardround_common.protocol.class_counts import CountReply, CountRequest
from wardround_server.cancellation import CancellationToken
from wardround_server.identity.membership import Membership
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.reporting.class_count_table import (
    ClassCountTable,
    SiteCountRow,
    read_class_count_table,
)
from wardround_server.reporting.status_tracker import StatusTracker
from wardround_server.storage.ledger import Ledger
from wardround_server.transport.site_client import (
    InvalidReplyError,
    SiteClient,
    SiteFailureError,
    SiteUnreachableError,
    Transport,
)

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.5


def request_class_counts(
    ledger: Ledger, classes: Sequence[str], timeout_s: float
) -> ClassCountTable | None:
    """Ask the running service, and wait until each site has replied or has a problem.

    Returns:
        The table so far, or None if the service did not take up the request in time.
    """
    try:
        request = CountRequest(nonce=secrets.token_hex(), classes=tuple(classes))
    except ValidationError as error:
        raise ConfigError(f"--{format_validation_error(error, CountRequest)}") from error
    ledger.set_note("count-request", request.model_dump_json())
    deadline = time.monotonic() + timeout_s
    while True:
        table = read_class_count_table(ledger)
        table = table if table and table.nonce == request.nonce else None
        is_settled = table and all(row.reply or row.problem for row in table.sites.values())
        if is_settled or time.monotonic() > deadline:
            return table
        time.sleep(_POLL_INTERVAL_S / 2)


@contextmanager
def serve_class_counts(ledger: Ledger, transport: Transport) -> Iterator[Transport]:
    """Answer count requests in a thread. Yields the transport that a run must use meanwhile."""
    counter = _ClassCounter(ledger, shared := _SharedTransport(transport))
    thread = threading.Thread(target=counter.serve_requests, daemon=True)
    thread.start()
    try:
        yield shared
    finally:
        counter.stopped.set()
        thread.join()


class _SharedTransport:
    """Allows one exchange with each site at a time, since a site has one message in flight."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._creation_lock = threading.Lock()
        self.poll_wait_s = transport.poll_wait_s
        self.max_concurrent_transfers = transport.max_concurrent_transfers

    def exchange(self, site: str, payload: bytes, stop: threading.Event) -> bytes:
        with self._creation_lock:
            lock = self._locks[site]
        while not lock.acquire(timeout=_POLL_INTERVAL_S):
            if stop.is_set():
                raise SiteUnreachableError("It did not reply before the run stopped.")
        try:
            return self._transport.exchange(site, payload, stop)
        finally:
            lock.release()


class _TableWriter(StatusTracker):
    """Stores each site's reply or wait reason in the table, and leaves the run's status alone."""

    def __init__(self, ledger: Ledger, table: ClassCountTable) -> None:
        super().__init__(ledger, RunCallback())
        self._ledger, self._table, self._lock = ledger, table, threading.Lock()
        ledger.set_note("class-counts", table.model_dump_json())

    def set_wait_reason(self, site: str, reason: str | None) -> None:
        self.set_row(site, SiteCountRow(problem=reason))

    def set_row(self, site: str, row: SiteCountRow) -> None:
        with self._lock:
            if self._table.sites[site] != row:
                self._table.sites[site] = row
                self._ledger.set_note("class-counts", self._table.model_dump_json())


class _ClassCounter:
    def __init__(self, ledger: Ledger, transport: Transport) -> None:
        self._ledger, self._transport = ledger, transport
        self.stopped = threading.Event()

    def serve_requests(self) -> None:
        while not self.stopped.wait(_POLL_INTERVAL_S):
            try:
                with suppress(InterruptedError):
                    if text := self._ledger.get_note("count-request"):
                        self._count_classes(text)
            except WardroundError:  # The ledger or the SuperLink, which the service reports.
                logger.debug("The class counts will be retried.", exc_info=True)

    def _count_classes(self, request_text: str) -> None:
        """Ask each enrolled site until it answers, or until a newer request replaces this one."""
        request, ledger = CountRequest.model_validate_json(request_text), self._ledger
        sites = list(Membership(ledger).list_public_keys())
        table = ClassCountTable(
            nonce=request.nonce,
            time=time.time(),
            classes=request.classes,
            sites=dict.fromkeys(sites, SiteCountRow()),
        )
        writer = _TableWriter(ledger, table)

        def check_request() -> None:
            if self.stopped.is_set() or ledger.get_note("count-request") != request_text:
                raise InterruptedError

        client = SiteClient(
            self._transport,
            ledger.weights,
            writer,
            retry_transient_errors=True,
            cancellation=CancellationToken(check_request),
        )
        with ThreadPoolExecutor(len(sites) or 1) as pool:
            list(pool.map(lambda s: writer.set_row(s, _fetch_row(client, s, request)), sites))
        ledger.clear_note("count-request", request_text)


def _fetch_row(client: SiteClient, site: str, request: CountRequest) -> SiteCountRow:
    try:
        reply = client.call(site, request, CountReply)
        if len(reply.classes) != len(request.classes):
            problem = f"{len(reply.classes)} class counts instead of {len(request.classes)}"
            raise InvalidReplyError(site, problem)
    except SiteFailureError as error:
        return SiteCountRow(problem=error.failure.message)
    except InvalidReplyError as error:
        return SiteCountRow(problem=str(error))
    return SiteCountRow(reply=reply)
