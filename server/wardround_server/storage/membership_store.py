"""The ledger's `site` and `key` tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from sqlite3 import Connection
from typing import NamedTuple

from wardround_common.protocol.enrolment import EnrolmentStatus
from wardround_server.storage.ledger import Ledger, add_event


class KeyRow(NamedTuple):
    site: str
    status: EnrolmentStatus


class InvitationRow(NamedTuple):
    site: str
    expiry_time: float


class MembershipStore:
    """Queries within one transaction. A site has at most one enrolled or unconfirmed key."""

    def __init__(self, database: Connection) -> None:
        self._database = database

    def list_statuses(self) -> dict[str, EnrolmentStatus]:
        return dict(self._database.execute("SELECT name, standing FROM site ORDER BY rowid"))

    def list_keys(self, status: EnrolmentStatus) -> dict[str, str]:
        query = "SELECT site, public_key FROM key WHERE standing = ? ORDER BY rowid"
        return dict(self._database.execute(query, (status,)))

    def find_key(self, public_key: str) -> KeyRow | None:
        query = "SELECT site, standing FROM key WHERE public_key = ?"
        row = self._database.execute(query, (public_key,)).fetchone()
        return KeyRow(*row) if row else None

    def find_invitation(self, token_digest: str) -> InvitationRow | None:
        query = "SELECT name, expires FROM site WHERE token = ?"
        row = self._database.execute(query, (token_digest,)).fetchone()
        return InvitationRow(*row) if row else None

    def set_invitation(self, site: str, token_digest: str, expiry_time: float) -> None:
        """Replace the site's invitation, adding the site if it is new."""
        self._database.execute(
            "INSERT OR IGNORE INTO site (name, standing) VALUES (?, 'invited')", (site,)
        )
        self._database.execute(
            "UPDATE site SET token = ?, expires = ? WHERE name = ?",
            (token_digest, expiry_time, site),
        )

    def delete_invitation(self, site: str) -> None:
        self._database.execute("UPDATE site SET token = NULL WHERE name = ?", (site,))

    def add_key(self, site: str, public_key: str) -> None:
        self._database.execute("INSERT INTO key VALUES (?, ?, 'enrolled')", (public_key, site))

    def set_status(self, site: str, status: EnrolmentStatus) -> None:
        """Set the status of the site and of its current key. Earlier keys keep theirs."""
        self._database.execute("UPDATE site SET standing = ? WHERE name = ?", (status, site))
        self._database.execute(
            "UPDATE key SET standing = ? "
            "WHERE site = ? AND standing IN ('enrolled', 'unconfirmed')",
            (status, site),
        )

    def add_event(self, text: str) -> None:
        add_event(self._database, text)


@contextmanager
def open_membership_store(ledger: Ledger, *, write: bool = False) -> Iterator[MembershipStore]:
    """`write` takes the write lock first, so that what the block reads stays true until it ends."""
    with ledger.open_transaction() as database:
        if write:
            database.execute("BEGIN IMMEDIATE")
        yield MembershipStore(database)
