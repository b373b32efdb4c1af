"""Ledger formats and corruption."""

import sqlite3
from contextlib import closing

import pytest

from wardround_common.errors import StorageError
from wardround_server.reporting.status import read_status
from wardround_server.storage import migrations
from wardround_server.storage.ledger import FILE_NAME, Ledger


def execute_sql(directory, statement):
    with closing(sqlite3.connect(directory / FILE_NAME)) as database, database:
        return database.execute(statement).fetchall()


@pytest.fixture
def version_1_directory(tmp_path):
    for statement in (*migrations._MIGRATIONS[0], "PRAGMA user_version = 1"):
        execute_sql(tmp_path, statement)
    Ledger.open(tmp_path).record_event("first")
    return tmp_path


def test_read_status_version_1_ledger_is_not_modified(version_1_directory):
    before = (version_1_directory / FILE_NAME).read_bytes()
    assert read_status(version_1_directory).tasks_done == 0
    assert (version_1_directory / FILE_NAME).read_bytes() == before


def test_ledger_version_1_is_migrated_with_its_content(version_1_directory):
    assert [text for _, text in Ledger(version_1_directory).read_events()] == ["first"]
    assert execute_sql(version_1_directory, "PRAGMA user_version") == [(migrations.LATEST_VERSION,)]


def test_migrate_failing_statement_rolls_back(version_1_directory, monkeypatch):
    failing = ("DELETE FROM event", "DELETE FROM absent")
    monkeypatch.setattr(migrations, "_MIGRATIONS", ((), failing))
    with pytest.raises(StorageError):
        Ledger(version_1_directory)
    assert len(Ledger.open(version_1_directory).read_events()) == 1
    assert execute_sql(version_1_directory, "PRAGMA user_version") == [(1,)]


def test_ledger_later_version_is_refused(version_1_directory):
    execute_sql(version_1_directory, "PRAGMA user_version = 99")
    with pytest.raises(StorageError, match="has format 99"):
        Ledger.open(version_1_directory)


@pytest.mark.parametrize("open_ledger", [Ledger, Ledger.open])
@pytest.mark.parametrize("content", [b"", bytes(8192)], ids=["empty", "zeroed"])
def test_ledger_empty_or_zeroed_file_is_corrupt(tmp_path, open_ledger, content):
    (tmp_path / FILE_NAME).write_bytes(content)
    with pytest.raises(StorageError, match="is corrupt"):
        open_ledger(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == content


def test_ledger_truncated_while_open_is_corrupt(tmp_path):
    ledger = Ledger(tmp_path)
    (tmp_path / FILE_NAME).write_bytes(b"")
    with pytest.raises(StorageError, match="is corrupt"):
        ledger.count_tasks()


def test_read_tasks_invalid_record_is_corrupt(tmp_path):
    ledger = Ledger(tmp_path)
    execute_sql(tmp_path, "INSERT INTO task VALUES (1, x'00')")
    with pytest.raises(StorageError, match="TaskEntry record is invalid"):
        ledger.read_tasks()


def test_transaction_value_error_of_caller_propagates(tmp_path):
    with pytest.raises(ValueError, match="caller"), Ledger(tmp_path).open_transaction():
        raise ValueError("caller")


def test_ledger_path_with_uri_characters_opens(tmp_path):
    directory = tmp_path / "a?b#c%20 d"
    Ledger(directory).record_event("first")
    assert execute_sql(directory, "SELECT text FROM event") == [("first",)]
