"""The ledger's format versions. `PRAGMA user_version` holds the version of a ledger file."""

import sqlite3

# Element N holds the statements that take a ledger from version N to version N + 1.
# Reading never migrates, so a migration must leave the queries of `status` and `log` valid.
_MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE setup (id INTEGER PRIMARY KEY CHECK (id = 1), entry BLOB NOT NULL)",
        "CREATE TABLE task (number INTEGER PRIMARY KEY, entry BLOB NOT NULL)",
        "CREATE TABLE event (id INTEGER PRIMARY KEY, time REAL NOT NULL, text TEXT NOT NULL)",
        "CREATE TABLE note (name TEXT PRIMARY KEY, value TEXT)",
        "CREATE TABLE site "
        "(name TEXT PRIMARY KEY, standing TEXT NOT NULL, token TEXT, expires REAL)",
        "CREATE TABLE key "
        "(public_key TEXT PRIMARY KEY, site TEXT NOT NULL, standing TEXT NOT NULL)",
    ),
    # The records in the existing tables also gain fields that a version 1 reader rejects.
    (
        "CREATE TABLE change (time REAL NOT NULL, text TEXT NOT NULL)",
        # `sites` is a JSON list: the site of each task up to this one.
        "CREATE TABLE rolled_back_task (id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, "
        "sites TEXT NOT NULL, setup BLOB NOT NULL, entry BLOB NOT NULL)",
        "CREATE TABLE rolled_back_manifest (site TEXT NOT NULL, name TEXT NOT NULL, "
        "manifest TEXT NOT NULL, UNIQUE (site, name, manifest))",
    ),
)

LATEST_VERSION = len(_MIGRATIONS)


def get_version(database: sqlite3.Connection) -> int:
    """Return the format version, which is 0 for an empty file."""
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def apply_migrations(database: sqlite3.Connection) -> None:
    """Upgrade to `LATEST_VERSION` in one transaction, which the caller commits."""
    if get_version(database) >= LATEST_VERSION:
        return
    database.execute("BEGIN IMMEDIATE")
    # The version is read again under the write lock: another process may have migrated.
    for statements in _MIGRATIONS[get_version(database) :]:
        for statement in statements:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {LATEST_VERSION}")
