"""The time of each site's last authenticated call, shared by the gateway and the status."""

import time

# A connected SuperNode sends a heartbeat about every 20 seconds.
SITE_TIMEOUT_S = 45


class ContactLog:
    def __init__(self) -> None:
        self._times: dict[str, float] = {}

    def record_contact(self, site: str) -> None:
        self._times[site] = time.time()

    def get_times(self) -> dict[str, float]:
        """Return the Unix time of the last call of each site that has called."""
        return dict(self._times)

    def is_online(self, site: str) -> bool:
        return time.time() - self._times.get(site, 0) < SITE_TIMEOUT_S

    def clear(self) -> None:
        self._times.clear()
