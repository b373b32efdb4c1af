"""Writes a run's status and events to the ledger."""

import threading
from collections.abc import Callable
from contextlib import suppress

from wardround_server.reporting.status import Status
from wardround_server.storage.ledger import Ledger, LedgerUnwritableError

_SAVE_INTERVAL_S = 1.5


class StatusWriter:
    """Ignores a full disk, which the next task commit reports."""

    def __init__(self, ledger: Ledger, build_status: Callable[[], Status]) -> None:
        self._ledger = ledger
        self._build_status = build_status
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._save_periodically, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def save_status(self) -> None:
        with suppress(LedgerUnwritableError):
            self._ledger.set_note("status", self._build_status().model_dump_json())

    def record_event(self, text: str) -> None:
        with suppress(LedgerUnwritableError):
            self._ledger.record_event(text)

    def _save_periodically(self) -> None:
        while not self._stopped.wait(_SAVE_INTERVAL_S):
            self.save_status()
