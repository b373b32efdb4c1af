"""Simulated sites over Flower: a SuperLink, the gateway, and a SuperNode and a worker per site."""

import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from wardround_client import keys
from wardround_client.config import SiteDirectory
from wardround_client.transport.flower import SuperNode
from wardround_common.errors import StorageError
from wardround_common.protocol.enrolment import EnrolmentRequest
from wardround_common.runtime.processes import (
    COMPUTE_ENVIRONMENT,
    LOOPBACK,
    RELAY_ENVIRONMENT,
    ProcessGroup,
    find_free_ports,
)
from wardround_server.identity.certificates import Certificates
from wardround_server.identity.membership import Membership
from wardround_server.reporting.contact_log import ContactLog
from wardround_server.storage.ledger import Ledger
from wardround_server.transport.flower import FlowerTransport

# Both ends of each transfer use this machine's memory.
_MAX_CONCURRENT_TRANSFERS = 2


@contextmanager
def start_flower_sites(
    ledger: Ledger, sites: Mapping[str, SiteDirectory], contacts: ContactLog | None = None
) -> Iterator[FlowerTransport]:
    """Run the sites within the block. They keep their keys; the TLS certificates are new."""
    directory = ledger.directory.absolute() / "flower"
    directory.mkdir(mode=0o700, exist_ok=True)
    certificates, membership = Certificates(directory), Membership(ledger)
    certificates.create_authority()
    certificates.create_server_certificate([LOOPBACK])
    for name, site in sites.items():
        shutil.copyfile(certificates.authority_path, site.authority)
        enrol_site(membership, name, site)
    with ExitStack() as stack:
        processes = stack.enter_context(ProcessGroup())
        listener = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        transport = FlowerTransport(
            directory,
            certificates,
            membership,
            processes,
            contacts or ContactLog(),
            max_concurrent_transfers=_MAX_CONCURRENT_TRANSFERS,
        )
        nodes = list(map(SuperNode.create, sites.values(), find_free_ports(len(sites))))
        address = f"{LOOPBACK}:{listener.getsockname()[1]}"
        processes.start(
            "A site's process",
            "wardround.simulation.forked_sites:main",
            [address, *(part for node in nodes for part in (node.directory.root, node.port))],
            log=directory / "workers.log",
            environment={
                **COMPUTE_ENVIRONMENT,
                **RELAY_ENVIRONMENT,
                "FLWR_HOME": str(directory / "home"),
            },
        )
        stack.enter_context(transport.serve_sites(listener))
        yield transport


def enrol_site(membership: Membership, name: str, site: SiteDirectory) -> None:
    """Enrol the key in the site directory, creating it if absent. An enrolled key is kept."""
    keys.ensure_key(site.key)
    public_key = keys.read_public_key(site.key)
    if membership.find_site(public_key) is None:
        token = membership.invite(name, lifetime_s=60)
        membership.handle_request(
            EnrolmentRequest(action="join", public_key=public_key, proof=token)
        )
    if membership.find_site(public_key) != name:
        raise StorageError(
            f"{site.key} is revoked or belongs to another site than {name}. Delete it, then run "
            "the same command again."
        )
