"""A site's privacy budget: every noisy release with its cost, in one SQLite file."""

import hmac
import secrets
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from wardround_client.errors import SiteError
from wardround_client.readers.case import Split
from wardround_common.privacy_accounting import compute_cost, compute_epsilon

_LOCK_TIMEOUT_S = 30
# A smaller remainder is rounding error, or would buy nothing but noise.
_MIN_COST_SHARE = 1e-6
_SCHEMA = """
CREATE TABLE IF NOT EXISTS release (
    key TEXT PRIMARY KEY, split TEXT NOT NULL, cost REAL NOT NULL, content BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS patient (digest BLOB PRIMARY KEY, split TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS secret (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
"""


class PrivacyBudget:
    """Costs add up within a split. A patient belongs to one split, so the largest sum counts."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get_spent_epsilon(self) -> float:
        """Return the epsilon that the site has spent over all tasks and runs."""
        if not self._path.exists():
            return 0.0
        with self._open_transaction("DEFERRED") as database:
            totals = database.execute("SELECT total(cost) FROM release GROUP BY split").fetchall()
        return compute_epsilon(max((total for (total,) in totals), default=0))

    def claim_patients(self, patients: Iterable[str], split: Split) -> set[str]:
        """Pin new `patients` to `split` permanently, and return those that belong to it."""
        with self._open_transaction("IMMEDIATE") as database:
            database.execute("INSERT OR IGNORE INTO secret VALUES (1, ?)", (secrets.token_bytes(),))
            (secret,) = database.execute("SELECT value FROM secret").fetchone()
            digests = {
                patient: hmac.digest(secret, patient.encode(errors="surrogatepass"), "sha256")
                for patient in patients
            }
            rows = ((digest, split) for digest in digests.values())
            database.executemany("INSERT OR IGNORE INTO patient VALUES (?, ?)", rows)
            claimed = set(database.execute("SELECT digest FROM patient WHERE split = ?", (split,)))
        return {patient for patient, digest in digests.items() if (digest,) in claimed}

    def get_or_release(
        self, key: str, split: Split, epsilon: float, share: float, run: Callable[[float], bytes]
    ) -> bytes | None:
        """Return the release named `key`, creating and charging it only the first time.

        Args:
            key: Names the release. It must not depend on the site's data.
            split: The split whose patients the mechanism reads.
            epsilon: The most that the site may have spent afterwards.
            share: The share of the remaining budget to spend, in (0, 1].
            run: The mechanism. It receives the cost that it may spend.

        Returns:
            The output of `run`, or None if it is a new release and no budget remains.
        """
        limit = compute_cost(epsilon)
        while True:
            with self._open_transaction("DEFERRED") as database:
                row = database.execute("SELECT content FROM release WHERE key = ?", (key,))
                if (stored := row.fetchone()) is not None:
                    return bytes(stored[0])
                spent = _sum_costs(database, split)
            if (cost := share * (limit - spent)) < _MIN_COST_SHARE * limit:
                return None
            # No lock is held meanwhile, since embedding the images can take hours.
            content = run(cost)
            with self._open_transaction("IMMEDIATE") as database:
                # If another process has spent in between, `content` is discarded unseen.
                if _sum_costs(database, split) == spent:
                    values = (key, split, cost, content)
                    database.execute("INSERT INTO release VALUES (?, ?, ?, ?)", values)
                    return content

    @contextmanager
    def _open_transaction(self, mode: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, _LOCK_TIMEOUT_S)) as database, database:
                database.executescript(f"{_SCHEMA} BEGIN {mode};")
                yield database
        except sqlite3.DatabaseError as error:
            detail = (
                f"Cannot use {self._path}: {error}. Check the disk, or restore the latest copy of "
                "the file. Deleting it would forget what the site has spent."
            )
            raise SiteError(
                "disk", "Its privacy budget cannot be read or saved.", detail
            ) from error


def _sum_costs(database: sqlite3.Connection, split: Split) -> float:
    query = "SELECT total(cost) FROM release WHERE split = ?"
    return float(database.execute(query, (split,)).fetchone()[0])
