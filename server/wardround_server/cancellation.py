"""Cooperative cancellation of a run."""

from collections.abc import Callable


class CancellationToken:
    """Polled about twice a second while the run waits for sites."""

    def __init__(self, *checks: Callable[[], object]) -> None:
        """Each of `checks` cancels the run by raising. Without any, the run is never cancelled."""
        self._checks = checks

    def raise_if_cancelled(self) -> None:
        for check in self._checks:
            check()
