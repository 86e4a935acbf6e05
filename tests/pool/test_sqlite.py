"""What only the SQLite back end has to get right: its file."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from cloud_agents.errors import StoreError
from cloud_agents.pool.sqlite import SqliteDocuments


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "pool.sqlite")


@pytest.fixture
def rival(path):
    """Has the lock of one who is setting up the new file."""
    with closing(sqlite3.connect(path, isolation_level=None)) as sql:
        sql.execute("BEGIN IMMEDIATE")
        yield sql


def test_opening_a_new_file_waits_for_another_who_sets_it_up(path, rival):
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(SqliteDocuments, path)
        assert not wait([opening], timeout=0.2).done
        rival.rollback()
        with closing(opening.result()) as documents:
            documents.create_database("db", "jobs")
            assert documents.databases("") == ["db"]


def test_a_file_that_stays_locked_is_named(path, rival, monkeypatch):
    monkeypatch.setattr("cloud_agents.pool.sqlite.BUSY_SECONDS", 0.05)
    with pytest.raises(StoreError, match=r"pool\.sqlite: database is locked"):
        SqliteDocuments(path)
