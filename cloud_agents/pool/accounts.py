"""The logins of a pool's agents. This alone goes through the `couchdb` package."""

import re
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import couchdb

from cloud_agents.errors import ConfigError, ConflictError, MissingError, UnavailableError
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.couch import CouchDocuments, agent_role
from cloud_agents.pool.documents import Rules
from cloud_agents.pool.http import SILENCE_SECONDS, Server, proxy_for, trust
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.pool.standing import USER_ID, USERS

# No dot, since an agent's ids are its login, a dot, and whatever it likes.
NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,31}")
# Of two who create a database at once, one is answered 500. The other may be a coordinator
# that is starting, or CouchDB itself, which creates its database of logins after it is up.
RETRY_SECONDS = 10


def login_of(pool: str, name: str) -> str:
    if not NAME.fullmatch(name):
        raise ConfigError(
            f"{name!r} cannot be an invitation's name. Use up to 32 of a-z, 0-9, _ and -."
        )
    return f"{pool}-{name}"


def invite(admin: Connection, name: str) -> Connection:
    """Return a new login that may serve the pool and do nothing else.

    The server keeps only its hash.
    """
    login, password = login_of(admin.pool, name), secrets.token_urlsafe(24)
    with _users(admin) as users:
        if USER_ID + login in users:
            raise ConfigError(
                f"{name} is invited already, and any number of agents may use its token. "
                f"If that is lost, run `cloud-agents revoke {name}` and invite it again."
            )
        RetryPolicy(seconds=RETRY_SECONDS).call(_open_to_agents, admin)
        roles = [agent_role(admin.pool)]
        users[USER_ID + login] = {
            "type": "user",
            "name": login,
            "password": password,
            "roles": roles,
        }
    return admin.model_copy(
        update={"user": login, "password": password, "lan_url": None, "private": False}
    )


def revoke(admin: Connection, name: str) -> None:
    login = login_of(admin.pool, name)
    with _users(admin) as users:
        if USER_ID + login not in users:
            prefix = f"{USER_ID}{admin.pool}-"
            known = [id.removeprefix(prefix) for id in users if id.startswith(prefix)]
            raise ConfigError(f"{name} is not invited. These are: {', '.join(known) or 'none'}.")
        del users[USER_ID + login]


def prepare(admin: Connection) -> None:
    """Make sure that the server has its database of logins."""
    with _users(admin):
        pass


def _open_to_agents(admin: Connection) -> None:
    """The pool's own database first: once it has its rules, so will every later one."""
    with closing(Pool.open(admin)) as pool:
        documents = pool.documents
        assert isinstance(documents, CouchDocuments)
        documents.create_database(pool.name, "pool")
        documents.admit_agents(pool.name, "pool")
        for name in documents.databases(f"{pool.name}-"):
            rules: Rules = "jobs" if pool.term_of_area(name) is None else "tensors"
            with suppress(MissingError):  # A run has dropped it meanwhile.
                documents.admit_agents(name, rules)


@contextmanager
def _users(admin: Connection) -> Iterator[Any]:
    with closing(Pool.open(admin)) as pool:
        if not isinstance(pool.documents, CouchDocuments):
            raise ConfigError("this pool is an SQLite file, which has no logins. Set COUCHDB_URL.")
        pool.require_admin()  # The package would send a wrong password again and again.
        RetryPolicy(seconds=RETRY_SECONDS).call(_create_users, pool.documents.server)
    session = couchdb.Session(timeout=SILENCE_SECONDS, retryable_errors=[])
    session.connection_pool = _Connections(admin.ca)
    server = couchdb.Server(admin.url, session=session)
    server.resource.credentials = admin.user, admin.password
    try:
        yield server[USERS]
    except (couchdb.HTTPError, HTTPException, OSError) as error:
        raise UnavailableError(f"cannot change the logins at {admin.url}: {error}") from None


def _create_users(server: Server) -> None:
    with suppress(ConflictError):
        server.json("PUT", USERS, has="ok")


class _Connections:
    """Connects for the `couchdb` package, which knows no private certificates or proxies."""

    def __init__(self, ca: str | None) -> None:
        self._ca = ca

    def get(self, url: str) -> HTTPConnection:
        parts = urlsplit(url)
        if parts.scheme == "http":
            return HTTPConnection(parts.netloc, timeout=SILENCE_SECONDS)
        proxy = proxy_for(url)
        place = urlsplit(proxy).netloc.rpartition("@")[2] if proxy else parts.netloc
        connection = HTTPSConnection(place, timeout=SILENCE_SECONDS, context=trust(url, self._ca))
        if proxy:
            connection.set_tunnel(parts.netloc)
        return connection

    def release(self, url: str, connection: HTTPConnection) -> None:
        connection.close()
