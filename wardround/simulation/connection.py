"""Start a simulation's sites, and track the run's status."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from wardround_client.config import SiteDirectory
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.reporting.contact_log import ContactLog
from wardround_server.reporting.status_tracker import StatusTracker
from wardround_server.storage.ledger import Ledger
from wardround_server.transport.site_client import Transport


@contextmanager
def connect_sites(
    ledger: Ledger, sites: Mapping[str, SiteDirectory], callback: RunCallback, *, in_process: bool
) -> Iterator[tuple[Transport, StatusTracker]]:
    """Yield the transport and the tracker that `run_plan` takes."""
    contacts = None if in_process else ContactLog()
    with (
        StatusTracker(ledger, callback, contacts) as tracker,
        _start_sites(ledger, sites, contacts) as transport,
    ):
        yield transport, tracker


def _start_sites(
    ledger: Ledger, sites: Mapping[str, SiteDirectory], contacts: ContactLog | None
) -> AbstractContextManager[Transport]:
    # Each import takes seconds, and only one of them is needed.
    if contacts is None:
        from wardround.simulation.in_process_transport import start_in_process_sites

        return start_in_process_sites(sites)
    from wardround.simulation.flower_transport import start_flower_sites

    return start_flower_sites(ledger, sites, contacts)
