"""What an HTTP response means. One that is not CouchDB's or the gateway's is only an outage."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from cloud_agents.errors import (
    BadResultError,
    CloudAgentsError,
    ConflictError,
    DiskError,
    ForbiddenError,
    LoginError,
    MissingError,
    StoreError,
    UnavailableError,
)

JSON, BYTES = "application/json", "application/octet-stream"
ERRORS: dict[int, type[CloudAgentsError]] = {
    # 202 is a cluster's word for a write that may have lost a race.
    202: ConflictError,
    401: ForbiddenError,
    403: ForbiddenError,
    404: MissingError,
    408: UnavailableError,
    409: ConflictError,
    412: ConflictError,
    422: BadResultError,
    429: UnavailableError,
    507: DiskError,
}


def is_from_server(header: Callable[[str], str | None], kind: str) -> bool:
    """Say whether an answer is CouchDB's, or has the `kind` of content that was asked for."""
    return bool((header("Content-Type") or "").startswith(kind) or header("X-Couch-Request-ID"))


class Response(NamedTuple):
    url: str
    status: int
    body: bytes
    is_servers: bool

    @property
    def reason(self) -> str | None:
        """Return the reason of an error, if the error has CouchDB's form."""
        with suppress(ValueError, KeyError, TypeError):
            found = json.loads(self.body)
            return str(found["reason"]) if found["error"] else None
        return None

    def json(self, key: str | None = None) -> Any:
        with suppress(ValueError, TypeError):
            found = json.loads(self.body)
            if key is None or key in found:
                return found
        raise UnavailableError(f"{self.url} does not answer as CouchDB does")

    def error(self, request: str) -> CloudAgentsError:
        status, reason = self.status, self.reason
        if status == 202 and self.is_servers:
            reason = "it may have lost a race"
        if reason:
            kind = ERRORS.get(status, UnavailableError if status >= 500 else StoreError)
            return kind(f"the pool at {self.url} answered {status} to {request}: {reason}")
        if status == 413:
            return StoreError(
                f"a proxy in front of {self.url} refuses large requests. Raise its limit on "
                "bodies to 3 MB (in nginx, client_max_body_size 3m)."
            )
        # A proxy speaks for a server that is down, and its 404 says nothing of our data.
        return UnavailableError(f"something other than the pool answers at {self.url} ({status})")

    def refused_login(self, name: str) -> LoginError:
        """Explain a refused login. Only a 401 is about the password: a 403 is a lockout."""
        advice = "Check COUCHDB_USER and COUCHDB_PASSWORD, or ask for a new join token."
        cause = advice if self.status == 401 else f"Its reason: {self.reason}"
        return LoginError(f'CouchDB at {self.url} refused the login "{name}". {cause}')
