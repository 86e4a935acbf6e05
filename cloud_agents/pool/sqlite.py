"""Documents in one SQLite file, for machines that have no build of CouchDB.

A reader that must wait leaves a loopback port in the file, and each write rings those ports.
"""

import json
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from cloud_agents.errors import ConflictError, MissingError, StoreError, UnavailableError
from cloud_agents.pool.documents import NOW, PAGE, Changes, Json, Rules, Where
from cloud_agents.pool.retry import RetryPolicy

FORMAT = 1
BUSY_SECONDS = 30
SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS databases (name TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS documents (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, db TEXT, id TEXT, rev INTEGER, body TEXT,
    UNIQUE (db, id));
CREATE TABLE IF NOT EXISTS waiters (port INTEGER PRIMARY KEY, db TEXT, until REAL);
PRAGMA user_version = {FORMAT};
"""


class SqliteDocuments:
    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        try:
            self._sql = sqlite3.connect(
                path, BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            (found,) = self._sql.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise StoreError(f"{path} has format {found}, not {FORMAT}: upgrade cloud-agents")
            if not found:
                RetryPolicy(seconds=BUSY_SECONDS).call(_set_up, self._sql)
            self._sql.execute("PRAGMA synchronous = NORMAL")
        except (sqlite3.Error, UnavailableError) as error:
            raise StoreError(f"cannot open the database {path}: {error}") from None

    def create_database(self, name: str, rules: Rules) -> None:
        with self._transaction(None, "IMMEDIATE") as sql:
            sql.execute("INSERT OR IGNORE INTO databases VALUES (?)", (name,))

    def drop_database(self, name: str) -> None:
        with self._transaction(None, "IMMEDIATE") as sql:
            sql.execute("DELETE FROM databases WHERE name = ?", (name,))
            sql.execute("DELETE FROM documents WHERE db = ?", (name,))

    def databases(self, prefix: str) -> list[str]:
        with self._transaction(None) as sql:
            names = sql.execute("SELECT name FROM databases ORDER BY name")
            return [name for (name,) in names if name.startswith(prefix)]

    def get(self, database: str, id: str) -> Json | None:
        return self._first(database, "id = ?", id)

    def last(self, database: str, prefix: str) -> Json | None:
        return self._first(database, "id BETWEEN ? AND ? ORDER BY id DESC", prefix, prefix + "~")

    def put(self, database: str, document: Json) -> str:
        (revision,) = self._write(database, [document])
        if revision is None:
            raise ConflictError(f"{document['_id']} in {database} has another revision")
        return revision

    def add(self, database: str, documents: Sequence[Json]) -> None:
        self._write(database, documents)

    def changes(self, database: str, since: str, timeout: float, *where: Where) -> Changes:
        found = self._changed(database, since, where)
        if found.documents or timeout <= 0:
            return found
        deadline = time.monotonic() + timeout
        with (
            self._wakeup_socket(database, timeout) as bell,
            suppress(TimeoutError, BlockingIOError),
        ):
            while not (found := self._changed(database, found.since, where)).documents:
                bell.settimeout(max(0, deadline - time.monotonic()))
                bell.recv(1)
        return found

    def close(self) -> None:
        with self._lock:
            self._sql.close()

    @contextmanager
    def _transaction(self, database: str | None, mode: str = "") -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._sql as sql:
                sql.execute(f"BEGIN {mode}")
                exists = "SELECT 1 FROM databases WHERE name = ?"
                if database and not sql.execute(exists, (database,)).fetchone():
                    raise MissingError(f"{self._path} has no database {database}")
                yield sql
        except sqlite3.Error as error:
            raise UnavailableError(f"cannot use the database {self._path}: {error}") from None

    def _first(self, database: str, condition: str, *values: str) -> Json | None:
        with self._transaction(database) as sql:
            query = f"SELECT body FROM documents WHERE db = ? AND {condition} LIMIT 1"
            row = sql.execute(query, (database, *values)).fetchone()
        return json.loads(row[0]) if row else None

    def _write(self, database: str, documents: Sequence[Json]) -> list[str | None]:
        with self._transaction(database, "IMMEDIATE") as sql:
            revisions = [_swap(sql, database, document) for document in documents]
            query = "SELECT port FROM waiters WHERE db = ? AND until > ?"
            ports = sql.execute(query, (database, time.time())).fetchall()
        for (port,) in ports:
            with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as ringer:
                ringer.sendto(b"!", ("127.0.0.1", port))
        return revisions

    def _changed(self, database: str, since: str, where: Sequence[Where]) -> Changes:
        # The plus keeps SQLite on the sequence, where the index would read the whole database.
        query = "SELECT sequence, body FROM documents WHERE sequence > ? AND +db = ? ORDER BY 1"
        documents: list[Json] = []
        with self._transaction(database) as sql:
            if since == NOW:
                since = str(sql.execute("SELECT max(sequence) FROM documents").fetchone()[0] or 0)
            for sequence, body in sql.execute(query, (int(since), database)):
                since, document = str(sequence), json.loads(body)
                if any(_fits(document, each) for each in where):
                    documents.append(document)
                if len(documents) == PAGE:
                    break
        return Changes(documents, since)

    @contextmanager
    def _wakeup_socket(self, database: str, timeout: float) -> Iterator[socket.socket]:
        with socket.socket(type=socket.SOCK_DGRAM) as bell:
            bell.bind(("127.0.0.1", 0))
            port = bell.getsockname()[1]
            with self._transaction(None, "IMMEDIATE") as sql:
                waiter = (port, database, time.time() + timeout)
                sql.execute("REPLACE INTO waiters VALUES (?, ?, ?)", waiter)
            yield bell
            with self._transaction(None, "IMMEDIATE") as sql:
                sql.execute("DELETE FROM waiters WHERE port = ? OR until < ?", (port, time.time()))


def _set_up(sql: sqlite3.Connection) -> None:
    try:
        sql.executescript(SCHEMA)
    except sqlite3.OperationalError as error:
        # Two that turn a new file to WAL together could deadlock, so SQLite refuses one at once.
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise UnavailableError(str(error)) from None
        raise


def _fits(document: Json, where: Where) -> bool:
    return all(document.get(field, ...) in values for field, values in where.items())


def _swap(sql: sqlite3.Connection, database: str, document: Json) -> str | None:
    place = (database, document["_id"])
    row = sql.execute("SELECT rev FROM documents WHERE db = ? AND id = ?", place).fetchone()
    if document.get("_rev") != (str(row[0]) if row else None):
        return None
    revision = row[0] + 1 if row else 1
    body = json.dumps({**document, "_rev": str(revision)}, allow_nan=False)
    sql.execute("REPLACE INTO documents VALUES (NULL, ?, ?, ?, ?)", (*place, revision, body))
    return str(revision)
