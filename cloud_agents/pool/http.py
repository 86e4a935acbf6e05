"""Requests to CouchDB, behind a session cookie, with every failure as one of our errors."""

import ipaddress
import itertools
import json
import ssl
import threading
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from cloud_agents.errors import (
    BadResultError,
    ConfigError,
    ConflictError,
    ForbiddenError,
    LoginError,
    MissingError,
    StoreError,
    UnavailableError,
)

CONNECT_SECONDS = 5
SILENCE_SECONDS = 30
MAX_SESSIONS = 5
# CouchDB serves a connection with one Erlang process, in whose mailbox unread messages gather.
# Every request then searches through them, so connections must not grow old.
REQUESTS_PER_CONNECTION = 100
MAX_REPLY = 64 * 2**20
ERRORS: dict[int, type[StoreError]] = {
    # 202 is a cluster's word for a write that may have lost a race.
    202: ConflictError,
    401: ForbiddenError,
    403: ForbiddenError,
    404: MissingError,
    408: UnavailableError,
    409: ConflictError,
    412: ConflictError,
    429: UnavailableError,
}


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def trust(url: str, ca: str | None) -> ssl.SSLContext:
    if ca:
        return ssl.create_default_context(cadata=ca)
    if url.startswith("https:"):
        return httpx.create_ssl_context()
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Server:
    """Safe to share between threads: each request in flight has a connection of its own."""

    def __init__(self, url: str, user: str | None, password: str | None, ca: str | None) -> None:
        self.url = url.rstrip("/")
        self._login = {"name": user, "password": password or ""} if user else None
        self._sessions = 0
        self._requests = itertools.count(1)
        self._refusal: LoginError | None = None
        self._lock = threading.Lock()
        try:
            self._http = httpx.Client(
                verify=trust(url, ca),
                trust_env=not is_loopback(url),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=16),
                headers={"Accept": "application/json", "Accept-Encoding": "identity"},
            )
        except (ImportError, ValueError, httpx.InvalidURL):
            raise ConfigError(
                "cannot use the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY. Give it as "
                "http://host:port, or for socks5:// run: pip install socksio"
            ) from None

    def json(self, method: str, *path: str, **options: Any) -> Any:
        body = self.request(method, *path, **options)
        try:
            return json.loads(body)
        except ValueError:
            raise UnavailableError(f"{self.url} does not answer as CouchDB does") from None

    def request(self, method: str, *path: str, **options: Any) -> bytes:
        expired = 0
        # A server that restarts forgets its sessions, and may do so again while we renew ours.
        for _ in range(MAX_SESSIONS if self._login else 1):
            session = self._log_in(expired) if self._sessions == expired else self._sessions
            status, body = self._send(method, path, **options)
            if status != 401:
                break
            expired = session
        if status in (200, 201) or (status == 202 and len(path) == 1):
            return body
        raise self._error(status, body, f"{method} /{'/'.join(path)}")

    def close(self) -> None:
        self._http.close()

    def _log_in(self, expired: int) -> int:
        with self._lock:
            if self._refusal:
                raise self._refusal
            if self._login and self._sessions == expired:
                status, body = self._send("POST", ("_session",), json=self._login)
                if status in (401, 403):
                    self._refusal = LoginError(
                        f'CouchDB at {self.url} refused the login "{self._login["name"]}". '
                        "Check COUCHDB_USER and COUCHDB_PASSWORD, or ask for a new join token."
                    )
                    raise self._refusal
                if status != 200:
                    raise UnavailableError(str(self._error(status, body, "a login")))
                self._sessions += 1
            return self._sessions

    def _send(
        self,
        method: str,
        path: tuple[str, ...],
        *,
        wait: float = 0,
        limit: int = MAX_REPLY,
        **options: Any,
    ) -> tuple[int, bytes]:
        url = "/".join([self.url, *(quote(part, safe="") for part in path)])
        timeout = httpx.Timeout(SILENCE_SECONDS + wait, connect=CONNECT_SECONDS)
        if next(self._requests) % REQUESTS_PER_CONNECTION == 0:
            options["headers"] = {**options.get("headers", {}), "Connection": "close"}
        parts, size = [], 0
        try:
            with self._http.stream(method, url, timeout=timeout, **options) as reply:
                for part in reply.iter_bytes():
                    parts.append(part)
                    size += len(part)
                    if size > (limit if reply.is_success else MAX_REPLY):
                        raise BadResultError(f"/{'/'.join(path)} is larger than {limit} bytes")
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            raise UnavailableError(f"cannot reach CouchDB at {self.url} ({cause})") from None
        return reply.status_code, b"".join(parts)

    def _error(self, status: int, body: bytes, request: str) -> StoreError:
        try:
            reason = str(json.loads(body)["reason"])
        except (ValueError, KeyError, TypeError):
            # A proxy speaks for a server that is down, and its 404 says nothing of our data.
            kind = StoreError if status == 413 else UnavailableError
            return kind(f"{self.url} answered {status} to {request}")
        kind = UnavailableError if status >= 500 else ERRORS.get(status, StoreError)
        return kind(f"CouchDB at {self.url} answered {status} to {request}: {reason}")
