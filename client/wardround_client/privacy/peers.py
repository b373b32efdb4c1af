"""The participants whose keys a site trusts.

Masks hide a site's statistics only while its peers are who they claim to be: a key that the
coordinator controls would reveal the secret rotation. So the site pins the keys that it first sees,
and its operator approves every later change.
"""

from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from wardround_client.config import SiteDirectory
from wardround_client.errors import SiteError
from wardround_common.errors import format_list
from wardround_common.io.atomic_write import write_file
from wardround_common.protocol.aggregation import SiteIdentity
from wardround_common.protocol.enrolment import compute_fingerprint
from wardround_common.records import Record
from wardround_common.secure_aggregation import has_valid_signature


class _Fingerprints(Record):
    format: int = 1
    sites: dict[str, str]


class PeerStore:
    """Approved and pending key fingerprints by site name.

    They are in two files, so that a waiting worker never overwrites an operator's approval.
    """

    def __init__(self, directory: SiteDirectory) -> None:
        self._root = directory.root
        self._approved_path = directory.root / "peers.json"
        self._pending_path = directory.root / "peers-pending.json"

    def read_approved(self) -> dict[str, str]:
        return _read_fingerprints(self._approved_path)

    def read_pending(self) -> dict[str, str]:
        return _select_unapproved(_read_fingerprints(self._pending_path), self.read_approved())

    def approve(self, fingerprints: Mapping[str, str]) -> None:
        _write_fingerprints(self._approved_path, {**self.read_approved(), **fingerprints})

    def clear(self) -> None:
        self._approved_path.unlink(missing_ok=True)
        self._pending_path.unlink(missing_ok=True)

    def check_participants(self, peers: Mapping[str, SiteIdentity], own_name: str) -> None:
        """Pin `peers` on first use, and raise SiteError while any differs from its pinned key."""
        if forged := [name for name, peer in peers.items() if not has_valid_signature(peer)]:
            message = f"The exchange key of {format_list(forged)} has an invalid signature."
            raise SiteError("policy", message)
        fingerprints = {name: compute_fingerprint(peer.public_key) for name, peer in peers.items()}
        del fingerprints[own_name]
        if not self._approved_path.exists():
            self.approve(fingerprints)
        if pending := _select_unapproved(fingerprints, self.read_approved()):
            _write_fingerprints(self._pending_path, pending)
            keys = format_list([f"{name} ({key})" for name, key in pending.items()])
            message = f"Its operator must approve the new or changed key of {keys}. Run there: "
            command = "wardround site approve"
            raise SiteError(
                "approval", f"{message}{command} DIR", f"{message}{command} {self._root}"
            )


def _select_unapproved(
    fingerprints: Mapping[str, str], approved: Mapping[str, str]
) -> dict[str, str]:
    return {name: key for name, key in fingerprints.items() if approved.get(name) != key}


def _read_fingerprints(path: Path) -> dict[str, str]:
    try:
        return _Fingerprints.model_validate_json(path.read_bytes()).sites if path.exists() else {}
    except ValidationError as error:
        detail = f"{path} is corrupt. Restore it, or delete it to trust the next keys received."
        raise SiteError("policy", "Its list of participants is corrupt.", detail) from error


def _write_fingerprints(path: Path, sites: dict[str, str]) -> None:
    write_file(path, _Fingerprints(sites=sites).model_dump_json(indent=2).encode())
