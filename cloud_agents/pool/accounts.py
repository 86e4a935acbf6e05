"""The logins of a pool's agents."""

import re
import secrets
from contextlib import suppress

from cloud_agents.errors import ConfigError, ConflictError, MissingError
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.couch import CouchDocuments, agent_role
from cloud_agents.pool.documents import Rules
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.pool.standing import USER_ID, USERS, invited_names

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


def invited_name(pool: str, login: str) -> str | None:
    """Return the name that a person gave a login. That of a Ray cluster is made up."""
    found = re.fullmatch(rf"{re.escape(pool)}-(?!ray-[0-9a-f]{{8}}$)(.+)", login)
    return found[1] if found else None


def invite(pool: Pool, name: str) -> Connection:
    """Return a new login that may serve the pool and do nothing else.

    The server keeps only its hash.
    """
    login, password = login_of(pool.name, name), secrets.token_urlsafe(24)
    documents = with_logins(pool)
    if documents.get(USERS, USER_ID + login):
        raise ConfigError(
            f"{name} is invited already, and any number of agents may use its token. "
            f"If that is lost, run `cloud-agents revoke {name}` and invite it again."
        )
    RetryPolicy(seconds=RETRY_SECONDS).call(_open_to_agents, pool, documents)
    user = {"type": "user", "name": login, "password": password}
    documents.put(USERS, {"_id": USER_ID + login, **user, "roles": [agent_role(pool.name)]})
    return pool.connection.model_copy(
        update={"user": login, "password": password, "lan_url": None, "private": False}
    )


def revoke(pool: Pool, name: str) -> None:
    login, documents = login_of(pool.name, name), with_logins(pool)
    if not (user := documents.get(USERS, USER_ID + login)):
        known = ", ".join(invited_names(documents.server, pool.name)) or "none"
        raise ConfigError(f"{name} is not invited. These are: {known}.")
    documents.server.json("DELETE", USERS, user["_id"], has="ok", params={"rev": user["_rev"]})


def with_logins(pool: Pool) -> CouchDocuments:
    """Return the server's documents, once it has its database of logins."""
    if not isinstance(documents := pool.documents, CouchDocuments):
        raise ConfigError("this pool is an SQLite file, which has no logins. Set COUCHDB_URL.")
    pool.require_admin()
    with suppress(ConflictError):
        RetryPolicy(seconds=RETRY_SECONDS).call(documents.server.json, "PUT", USERS, has="ok")
    return documents


def _open_to_agents(pool: Pool, documents: CouchDocuments) -> None:
    """Admit them to the pool's own database first: once it has its rules, so has each later one."""
    documents.create_database(pool.name, "pool")
    documents.admit_agents(pool.name, "pool")
    for name in documents.databases(f"{pool.name}-"):
        rules: Rules = "jobs" if pool.term_of_area(name) is None else "tensors"
        with suppress(MissingError):  # A run has dropped it meanwhile.
            documents.admit_agents(name, rules)
