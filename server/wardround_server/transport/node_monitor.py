"""What the gateway observes of one site's SuperNode: polls, transfer progress and duplicates."""

import asyncio
import threading
import time
from contextlib import suppress

from starlette.requests import Request

# Longer than one poll cycle of an idle SuperNode: a 20 s hold and a 3 s sleep.
_DUPLICATE_EXPIRY_S = 30


class NodeMonitor:
    """All times are on the monotonic clock."""

    def __init__(self) -> None:
        self.last_progress_time = 0.0
        """When part of a message last moved in either direction. Heartbeats do not count."""
        self.must_reconnect = False
        """Whether the gateway refuses the node's calls until it has restarted."""
        self._activation_time = 0.0
        self._idle_time = 0.0
        self._overlap_time: float | None = None
        self._held_polls: list[tuple[Request, float]] = []
        self._polled = threading.Condition()
        self._message_ready = asyncio.Event()

    def record_activation(self) -> None:
        self._activation_time, self.must_reconnect = time.monotonic(), False

    def record_progress(self) -> None:
        self.last_progress_time = time.monotonic()

    def has_duplicate(self) -> bool:
        """Return whether two SuperNodes have recently polled with the site's key."""
        overlap_time = self._overlap_time
        return overlap_time is not None and time.monotonic() < overlap_time + _DUPLICATE_EXPIRY_S

    def wait_until_idle(self, since: float, timeout_s: float) -> bool:
        """Return whether a poll that started after `since` has found no message.

        A node handles one message at a time, so it has then answered or lost all earlier ones.
        """
        with self._polled:
            return self._polled.wait_for(lambda: self._idle_time > since, timeout_s)

    def release_polls(self) -> None:
        """End the held polls. Call it on the gateway's event loop."""
        self._message_ready.set()

    async def wait_for_message(
        self, request: Request, arrival_time: float, poll_time: float, deadline: float
    ) -> bool:
        """Hold a poll that found nothing at `poll_time`. Return whether to repeat it."""
        await self._detect_overlap(arrival_time)
        with self._polled:
            self._idle_time = max(poll_time, self._idle_time)
            self._polled.notify_all()
        self._held_polls.append((request, arrival_time))
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._message_ready.wait(), deadline - time.monotonic())
                # A message pulled for a closed connection would be lost.
                if not await request.is_disconnected():
                    self._message_ready.clear()
                    return True
            return False
        finally:
            self._held_polls[:] = [held for held in self._held_polls if held[0] is not request]

    async def _detect_overlap(self, arrival_time: float) -> None:
        # A SuperNode has one poll open at a time. A poll from before the last activation may
        # belong to a process that has since been restarted, so it proves nothing.
        for other, other_arrival_time in list(self._held_polls):
            is_current = min(arrival_time, other_arrival_time) > self._activation_time
            if is_current and not await other.is_disconnected():
                self._overlap_time = time.monotonic()
