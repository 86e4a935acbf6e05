"""Documents in CouchDB, with the rules and the views of each kind of database."""

import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files

from cloud_agents.errors import ConflictError, MissingError, StoreError, UnavailableError
from cloud_agents.pool.documents import PAGE, Changes, Json, Rules, Where
from cloud_agents.pool.http import Server

RULES_ID = "_design/rules"
LAST_CHARACTER = "\ufff0"

_IS_WORK = 'doc.job_type && doc.job_type !== "model_update"'
_JOB = "{status: doc.status, agent: doc.agent, step: doc.params.step, finished: doc.finished_at}"
_FAILURE = "{error: doc.result && doc.result.error, agent: doc.agent, finished: doc.finished_at}"
_AGENT = "{state: doc.state, machine: doc.machine, device: doc.device, heard: doc.updated_at}"


def _design(name: str, **views: tuple[str, str, str]) -> Json:
    maps = {
        view: {"map": f"function (doc) {{\n  if ({when}) {{\n    emit({key}, {value});\n  }}\n}}"}
        for view, (when, key, value) in views.items()
    }
    return {"_id": f"_design/{name}", "autoupdate": False, "views": maps}


# The views that Fauxton lists. CouchDB builds one only when somebody opens it.
VIEWS: dict[Rules, Json] = {
    "jobs": _design(
        "jobs",
        by_status=(_IS_WORK, "doc.status", _JOB),
        by_step=(_IS_WORK, "doc.params.step", _JOB),
        by_agent=(f"{_IS_WORK} && doc.agent", "doc.agent", _JOB),
        failed=('doc.status === "failed"', "doc.params.step", _FAILURE),
    ),
    "pool": _design("agents", by_name=("doc.device && doc.state", "doc.name", _AGENT)),
}


def agent_role(pool: str) -> str:
    return f"{pool}-agent"


class CouchDocuments:
    """These are the documents of one server.

    A `private` pool admits only the admin, until an invitation.

    A validator costs 3 ms a document, and would have nobody to refuse.
    """

    def __init__(self, server: Server, pool: str, *, private: bool = False) -> None:
        self.server = server
        self._pool, self._role, self._private = pool, agent_role(pool), private

    def create_database(self, name: str, rules: Rules) -> None:
        # With one copy a revision check is a true compare-and-swap, even on a cluster.
        with suppress(ConflictError):
            self.server.json("PUT", name, has="ok", params={"q": 1, "n": 1})
        if rules in VIEWS:
            self.add(name, [VIEWS[rules]])
        if not self._private or self.get(self._pool, RULES_ID):
            self.admit_agents(name, rules)

    def admit_agents(self, name: str, rules: Rules) -> None:
        # The validator goes in first, so that no member ever meets the database without it.
        validator = (files(__package__) / "validators" / f"{rules}.js").read_text("utf-8")
        design = self.get(name, RULES_ID) or {"_id": RULES_ID}
        if design.get("validate_doc_update") != validator:
            self.add(name, [{**design, "validate_doc_update": validator}])
        security = self.server.json("GET", name, "_security")
        roles = security.setdefault("members", {}).setdefault("roles", [])
        if self._role not in roles:
            roles.append(self._role)
            self.server.json("PUT", name, "_security", has="ok", json=security)

    def drop_database(self, name: str) -> None:
        with suppress(MissingError):
            self.server.json("DELETE", name, has="ok")

    def databases(self, prefix: str) -> list[str]:
        span = {"startkey": json.dumps(prefix), "endkey": json.dumps(prefix + LAST_CHARACTER)}
        return sorted(self.server.rows("GET", "_all_dbs", params=span))

    def get(self, database: str, id: str) -> Json | None:
        return self._first(database, key=json.dumps(id))

    def put(self, database: str, document: Json) -> str:
        return str(
            self.server.json("PUT", database, document["_id"], has="rev", json=document)["rev"]
        )

    def add(self, database: str, documents: Sequence[Json]) -> None:
        for row in self.server.rows("POST", database, "_bulk_docs", json={"docs": documents}):
            if row.get("error") not in (None, "conflict"):
                raise StoreError(f"CouchDB refused {row['id']} in {database}: {row['reason']}")

    def last(self, database: str, prefix: str) -> Json | None:
        start, end = json.dumps(prefix + LAST_CHARACTER), json.dumps(prefix)
        return self._first(database, startkey=start, endkey=end, descending="true")

    def changes(self, database: str, since: str, timeout: float, *where: Where) -> Changes:
        query: Json = {"since": since, "include_docs": "true", "limit": PAGE, "filter": "_selector"}
        query["seq_interval"] = PAGE  # Only the last sequence is worth CouchDB's encoding.
        if timeout > 0:
            query |= {"feed": "longpoll", "timeout": max(1, round(timeout * 1000))}
        choices = [{key: {"$in": list(values)} for key, values in each.items()} for each in where]
        body = {"selector": {"$or": choices}}
        try:
            reply = self.server.json(
                "POST", database, "_changes", has="results", params=query, json=body, wait=timeout
            )
        except UnavailableError:
            if timeout <= 0:
                raise
            # The timer starts again at every change, so a busy database can seem a silent one.
            return self.changes(database, since, 0, *where)
        rows = [row for row in reply["results"] if not row["id"].startswith("_")]
        return Changes([row["doc"] for row in rows if not row.get("deleted")], reply["last_seq"])

    def close(self) -> None:
        self.server.close()

    def _first(self, database: str, **query: str) -> Json | None:
        """Unlike a plain GET, this has a 404 only for a missing database."""
        params = {**query, "include_docs": "true", "limit": 1}
        rows = self.server.json("GET", database, "_all_docs", has="rows", params=params)["rows"]
        return rows[0]["doc"] if rows else None
