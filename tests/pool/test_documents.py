"""The contract of the document seam, on every back end."""

import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from cloud_agents.errors import ConflictError, MissingError
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.documents import BEGINNING, NOW, PAGE
from cloud_agents.pool.pool import Pool
from tests.support.lab import PASSWORD

RED = {"colour": ["red"]}


@pytest.fixture(params=["couchdb", "sqlite"])
def connect(request, tmp_path):
    couchdb = request.param == "couchdb"
    url = request.getfixturevalue("couchdb_url") if couchdb else f"sqlite:{tmp_path}/é 1.sqlite"
    connection = Connection(url=url, pool="pool", user="admin", password=PASSWORD)
    return lambda: closing(Pool.open(connection).documents)


@pytest.fixture
def store(connect):
    with connect() as documents:
        yield documents


@pytest.fixture
def db(store):
    store.create_database(name := f"db_{secrets.token_hex(4)}", "jobs")
    yield name
    store.drop_database(name)


def ids(changes):
    return [document["_id"] for document in changes.documents]


def test_a_document_comes_back_as_it_was_written(store, db):
    document = {"_id": "a", "text": "\"'; DROP é 🙂 </b>", "n": 0.1 + 0.2, "list": [None, {}]}
    revision = store.put(db, document)
    assert store.get(db, "a") == document | {"_rev": revision}
    assert store.get(db, "b") is None


def test_only_the_stored_revision_can_be_written_over(store, db):
    first = store.put(db, {"_id": "a"})
    store.put(db, {"_id": "a", "_rev": first, "n": 1})
    for stale in ({"_rev": first}, {}):
        with pytest.raises(ConflictError):
            store.put(db, {"_id": "a", "n": 2, **stale})
    assert store.get(db, "a")["n"] == 1


def test_a_race_has_one_winner(store, connect, db):
    def claim(document):
        with connect() as own:
            try:
                own.put(db, document)
            except ConflictError:
                return None
            return document["by"]

    with ThreadPoolExecutor(4) as racers:
        for race in map(str, range(10)):
            old = {"_id": race, "_rev": store.put(db, {"_id": race})}
            won = set(racers.map(claim, [old | {"by": name} for name in "abcd"])) - {None}
            assert won == {store.get(db, race)["by"]}


def test_adding_again_changes_nothing(store, db):
    store.add(db, [{"_id": "a", "n": 1}])
    store.add(db, [{"_id": "a", "n": 2}, {"_id": "b", "n": 2}])
    store.create_database(db, "jobs")
    assert [store.get(db, id)["n"] for id in "ab"] == [1, 2]


def test_last_keeps_to_its_prefix(store, db):
    store.add(db, [{"_id": id} for id in ("u-9", "v-09", "v-10", "w-1")])
    assert store.last(db, "v-")["_id"] == "v-10"
    assert store.last(db, "x-") is None


def test_changes_give_what_fits_once_and_in_pages(store, db):
    store.add(db, [{"_id": f"{n:03}", "colour": "red"} for n in range(PAGE + 1)])
    store.add(db, [{"_id": "blue", "colour": "blue"}, {"_id": "none", "colour": None}])
    first = store.changes(db, BEGINNING, 0, RED)
    second = store.changes(db, first.since, 0, RED)
    assert (len(ids(first)), len({*ids(first), *ids(second)})) == (PAGE, PAGE + 1)
    assert not ids(store.changes(db, second.since, 0.01, RED))
    either = store.changes(db, BEGINNING, 0, {"colour": [None]}, {"_id": ["blue"]})
    assert sorted(ids(either)) == ["blue", "none"]


def test_a_wait_from_now_ends_at_the_next_write_that_fits(store, connect, db):
    store.put(db, {"_id": "old", "colour": "red"})
    since = store.changes(db, NOW, 0).since
    with ThreadPoolExecutor() as pool, connect() as other:
        waiting = pool.submit(store.changes, db, since, 600, RED)
        other.put(db, {"_id": "blue", "colour": "blue"})
        other.put(db, {"_id": "new", "colour": "red"})
        assert ids(waiting.result()) == ["new"]


def test_a_program_with_over_a_thousand_open_files_can_wait(connect, db):
    with ExitStack() as stack:
        try:
            while stack.enter_context(socket.socket()).fileno() < 1100:
                pass
        except OSError:
            pytest.skip("this system lets a process open too few files")
        assert ids(stack.enter_context(connect()).changes(db, BEGINNING, 0.05, RED)) == []


def test_a_dropped_database_is_missing_and_comes_back_empty(store, db):
    store.put(db, {"_id": "a"})
    assert store.databases(db[:-1]) == [db]
    store.drop_database(db)
    store.drop_database(db)
    assert store.databases(db) == []
    for call, *arguments in [
        (store.get, "a"),
        (store.put, {"_id": "a"}),
        (store.changes, BEGINNING, 0, RED),
    ]:
        with pytest.raises(MissingError):
            call(db, *arguments)
    store.create_database(db, "jobs")
    assert store.get(db, "a") is None
