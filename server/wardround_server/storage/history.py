"""The ledger's record of changes of course: rolled-back tasks, and why they were rolled back."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from sqlite3 import Connection
from typing import NamedTuple

from wardround_common.records import Record
from wardround_server.storage.ledger import Ledger, add_event
from wardround_server.storage.schema import Setup, TaskEntry


class UsedManifest(NamedTuple):
    site: str
    name: str
    manifest: str


class RolledBackTask(Record):
    id: int
    number: int
    site: str
    time: float
    """When it was rolled back, as Unix time."""


def list_entry_manifests(entry: TaskEntry) -> list[UsedManifest]:
    cohorts = {entry.task.site: entry.cohort, **entry.site_cohorts}
    return [
        UsedManifest(site, item.name, item.manifest)
        for site, cohort in cohorts.items()
        for item in cohort
    ]


class History:
    """Queries within one transaction, on a ledger of the latest format."""

    def __init__(self, database: Connection) -> None:
        self._database = database

    def list_changes(self) -> list[tuple[float, str]]:
        """Return (Unix time, text), oldest first."""
        return self._database.execute("SELECT time, text FROM change ORDER BY rowid").fetchall()

    def list_manifests(self) -> list[UsedManifest]:
        """List the manifests that rolled-back tasks used. They outlive those tasks' deletion."""
        rows = self._database.execute("SELECT * FROM rolled_back_manifest ORDER BY rowid")
        return [UsedManifest(*row) for row in rows]

    def list_rolled_back_tasks(self) -> list[RolledBackTask]:
        rows = self._database.execute("SELECT id, sites, time FROM rolled_back_task ORDER BY id")
        return [
            RolledBackTask(id=row_id, number=len(sites), site=sites[-1], time=rollback_time)
            for row_id, text, rollback_time in rows.fetchall()
            if (sites := json.loads(text))
        ]

    def read_rolled_back_task(self, row_id: int) -> tuple[Setup, TaskEntry] | None:
        # Bound as text, because `row_id` may come from a URL and exceed SQLite's 64 bits.
        query = "SELECT setup, entry FROM rolled_back_task WHERE id = ?"
        row = self._database.execute(query, (str(row_id),)).fetchone()
        return (Setup.decode(row[0]), TaskEntry.decode(row[1])) if row else None

    def add_change(self, text: str) -> None:
        """Record `text` as a change and as an event."""
        self._database.execute("INSERT INTO change VALUES (?, ?)", (time.time(), text))
        add_event(self._database, text)

    def replace_setup(self, setup: Setup) -> None:
        self._database.execute("UPDATE setup SET entry = ?", (setup.encode(),))

    def roll_back(self, setup: Setup, entries: list[TaskEntry], task_count: int) -> None:
        """Move the `entries` after the first `task_count` to the rolled-back tasks."""
        for entry in entries[task_count:]:
            sites = json.dumps([item.task.site for item in entries[: entry.number]])
            self._database.execute(
                "INSERT INTO rolled_back_task (time, sites, setup, entry) VALUES (?, ?, ?, ?)",
                (time.time(), sites, setup.encode(), entry.encode()),
            )
            self._database.executemany(
                "INSERT OR IGNORE INTO rolled_back_manifest VALUES (?, ?, ?)",
                list_entry_manifests(entry),
            )
        self._database.execute("DELETE FROM task WHERE number > ?", (task_count,))
        self._database.execute("DELETE FROM note WHERE name IN ('delivered', 'rejection')")

    def delete_site(self, site: str) -> None:
        """Delete each rolled-back task that `site` influenced, and its scores from the others."""
        database = self._database
        database.execute("DELETE FROM rolled_back_manifest WHERE site = ?", (site,))
        database.execute(
            "DELETE FROM rolled_back_task WHERE ? IN (SELECT value FROM json_each(sites))", (site,)
        )
        for table in ("task", "rolled_back_task"):
            for (row_id,) in database.execute(f"SELECT rowid FROM {table}").fetchall():
                row = database.execute(f"SELECT entry FROM {table} WHERE rowid = ?", (row_id,))
                entry = TaskEntry.decode(row.fetchone()[0])
                ahead = {name: counts for name, counts in entry.ahead.items() if name != site}
                content = entry.model_copy(update={"ahead": ahead}).encode()
                database.execute(f"UPDATE {table} SET entry = ? WHERE rowid = ?", (content, row_id))


@contextmanager
def open_history(ledger: Ledger) -> Iterator[History]:
    with ledger.open_transaction() as database:
        database.execute("PRAGMA secure_delete = ON")  # Overwrites a deleted task's head.
        yield History(database)
