"""What a standing pool passes on for each role. Its CouchDB is old, so the list is short."""

import re
from typing import NamedTuple

from aiohttp import web

from cloud_agents.pool.answers import JSON

ID = r"[a-z0-9][a-z0-9_.-]*"
LOGIN_BYTES = 4096
KEYS = ("key", "startkey", "endkey", "descending", "include_docs", "limit")
FEED = ("since", "include_docs", "limit", "filter", "seq_interval", "feed", "timeout")


class Rule(NamedTuple):
    """A request fits if its method and its path do, and its query has no other keys than these."""

    methods: str
    path: str
    query: tuple[str, ...] = ()

    def fits(self, request: web.Request) -> bool:
        return bool(
            request.method in self.methods.split()
            and re.fullmatch(self.path, request.rel_url.raw_path)
            and set(request.query) <= set(self.query)
            and set(request.query.getall("filter", ())) <= {"_selector"}
        )


ANYONE = [Rule("GET", "/_up"), Rule("POST", "/_session")]
AGENT = [
    *ANYONE,
    Rule("GET", "/(_chunks)?"),
    Rule("GET", "/_session", ("basic",)),
    Rule("GET PUT", f"/_chunks/{ID}/{ID}/[0-9]+", ("size", "chunk_bytes", "recurring")),
    Rule("GET POST", f"/{ID}/_all_docs", KEYS),
    Rule("POST", f"/{ID}/_changes", FEED),
    Rule("GET PUT", f"/{ID}/{ID}"),
]
# This is all that a coordinator on another machine needs. On loopback the admin may do anything.
ADMIN = [
    *AGENT,
    Rule("GET", "/_all_dbs", KEYS),
    Rule("PUT DELETE", f"/{ID}", ("q", "n")),
    Rule("POST", f"/{ID}/_bulk_docs"),
    Rule("GET PUT", f"/{ID}/_security"),
    Rule("GET", "/_chunks/_areas", ("prefix",)),
    Rule("PUT DELETE", f"/_chunks/{ID}"),
]


def is_allowed(request: web.Request, rules: list[Rule]) -> bool:
    if request.body_exists and not request.path.startswith("/_chunks/"):
        is_login = request.path == "/_session"
        kinds = (JSON, "application/x-www-form-urlencoded") if is_login else (JSON,)
        if request.content_type not in kinds or "Content-Encoding" in request.headers:
            return False
        if is_login and not 0 < (request.content_length or 0) <= LOGIN_BYTES:
            return False
    return any(rule.fits(request) for rule in rules)
