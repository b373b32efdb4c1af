"""Progress reporting and cancellation of a job."""

import threading
from collections.abc import Callable, Sequence

from wardround_common.protocol.commands import Progress

_MAX_LOSS_POINTS = 100


class JobCancelledError(Exception):
    """Raised inside a job by its reporter, after the job is cancelled."""


class ProgressReporter:
    """Tracks a job's progress. Every update is also a cancellation point.

    Args:
        guard: Called on every update. It raises to abort the job, as when the site is paused.
    """

    def __init__(self, guard: Callable[[], None] = lambda: None) -> None:
        self.progress = Progress()
        self.cancelled = threading.Event()
        self._guard = guard

    def begin(self, total: int, done: int = 0, epochs: int = 0) -> None:
        """Start a phase of `total` items, of which `done` are already complete."""
        self.progress = Progress(done=done, total=total, epochs=epochs)
        self.advance(0)

    def advance(self, count: int) -> None:
        """Add `count` completed items, or raise if the job is cancelled or the guard fails."""
        if self.cancelled.is_set():
            raise JobCancelledError
        self._guard()
        self.progress = self.progress.model_copy(update={"done": self.progress.done + count})

    def report_losses(self, losses: Sequence[dict[str, float]]) -> None:
        """Publish the loss curve, subsampled to at most _MAX_LOSS_POINTS points."""
        points = tuple(losses[:: 1 + len(losses) // _MAX_LOSS_POINTS])
        self.progress = self.progress.model_copy(update={"losses": points})
