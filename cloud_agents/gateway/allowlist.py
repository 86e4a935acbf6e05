"""What the gateway passes on for each role. Its CouchDB may be old, so the list is short."""

import re
from typing import NamedTuple

from aiohttp import web

from cloud_agents.pool.responses import BYTES, JSON

ID = r"[a-z0-9][a-z0-9_.-]*"
FORM, LOGIN_BYTES = "application/x-www-form-urlencoded", 4096
SHAPE = ("size", "chunk_bytes", "recurring")
KEYS = ("key", "startkey", "endkey", "descending", "include_docs", "limit")
FEED = ("since", "include_docs", "limit", "filter", "seq_interval", "feed", "timeout")


class Rule(NamedTuple):
    """A request fits if its method, its path and any body's type do, and its query's keys."""

    methods: str
    path: str
    query: tuple[str, ...] = ()
    bodies: tuple[str, ...] = (JSON,)

    def fits(self, request: web.Request) -> bool:
        return bool(
            request.method in self.methods.split()
            and re.fullmatch(self.path, request.rel_url.raw_path)
            and (request.content_type in self.bodies or not request.body_exists)
            and set(request.query) <= set(self.query)
            and set(request.query.getall("filter", ())) <= {"_selector"}
        )


ANYONE = [Rule("GET", "/_up"), Rule("POST", "/_session", bodies=(JSON, FORM))]
# In plain HTTP, and so on loopback, a browser also gets what Fauxton needs before its login.
LOCAL = [*ANYONE, Rule("GET", "/(_chunks|_session|_utils(/.*)?)?")]
AGENT = [
    *ANYONE,
    Rule("GET", "/(_chunks)?"),
    Rule("GET", "/_session", ("basic",)),
    Rule("GET PUT", f"/_chunks/{ID}/{ID}/[0-9]+", SHAPE, (BYTES,)),
    Rule("PUT", f"/{ID}-tensors-{ID}/{ID}", bodies=("multipart/related",)),
    Rule("GET", f"/{ID}-tensors-{ID}/{ID}/chunk"),
    Rule("GET POST", f"/{ID}/_all_docs", KEYS),
    Rule("POST", f"/{ID}/_changes", FEED),
    Rule("GET PUT", f"/{ID}/{ID}"),
]
# This is all that the commands need on another machine. On loopback the admin may do anything.
ADMIN = [
    *AGENT,
    Rule("GET", "/_all_dbs", KEYS),
    Rule("PUT DELETE", f"/{ID}", ("q", "n")),
    Rule("POST", f"/{ID}/_bulk_docs"),
    Rule("GET PUT", f"/{ID}/_security"),
    Rule("GET", "/_chunks/_areas", ("prefix",)),
    Rule("PUT DELETE", f"/_chunks/{ID}"),
    Rule("GET", "/(_pool|_users/_all_docs)", KEYS),
    Rule("PUT", "/_users"),
    Rule("PUT DELETE", f"/_users/org\\.couchdb\\.user(:|%3A){ID}", ("rev",)),
]


def is_allowed(request: web.Request, rules: list[Rule]) -> bool:
    is_login = (request.method, request.path) == ("POST", "/_session")
    if is_login and not 0 < (request.content_length or 0) <= LOGIN_BYTES:
        return False
    return "Content-Encoding" not in request.headers and any(rule.fits(request) for rule in rules)
