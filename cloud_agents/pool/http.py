"""Requests to CouchDB or its gateway, in a session, with every failure as one of our errors."""

import ipaddress
import itertools
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from cloud_agents.errors import (
    BadResultError,
    ConfigError,
    LoginError,
    UnavailableError,
)
from cloud_agents.pool.answers import BYTES, JSON, Answer, is_from_server

CONNECT_SECONDS = 5
SILENCE_SECONDS = 30
IDLE_SECONDS = 20  # A router may forget an idle connection, and tell neither end.
MAX_SESSIONS = 5
# CouchDB serves a connection with one Erlang process, in whose mailbox unread messages gather.
# Every request then searches through them, so connections must not grow old.
REQUESTS_PER_CONNECTION = 100
MAX_REPLY = 64 * 2**20
AUTHORITY_NAME, POOL_NAME = "Cloud Agents pool authority", "cloud-agents-pool.invalid"


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _OfOnePool(ssl.SSLContext):
    """A pool's own authority signs for nobody else, so the pool is known at any address."""

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        options["server_hostname"] = POOL_NAME
        return super().wrap_socket(*arguments, **options)


def trust(url: str, ca: str | None) -> ssl.SSLContext:
    if ca:
        (own := _OfOnePool(ssl.PROTOCOL_TLS_CLIENT)).load_verify_locations(cadata=ca)
        is_a_pools = any(AUTHORITY_NAME in str(each["subject"]) for each in own.get_ca_certs())
        return own if is_a_pools else ssl.create_default_context(cadata=ca)
    if url.startswith("https:"):
        return httpx.create_ssl_context()
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def proxy_for(url: str) -> str | None:
    parts, proxies = urlsplit(url), getproxies()
    direct = is_loopback(url) or proxy_bypass(parts.netloc)
    return None if direct else proxies.get(parts.scheme) or proxies.get("all")


class Server:
    """This is the pool's address.

    Threads may share it, since each request has a connection of its own. While the address cannot
    be reached, the `other_urls` take its place in turn.
    """

    def __init__(
        self,
        url: str,
        user: str | None,
        password: str | None,
        ca: str | None,
        other_urls: Sequence[str] = (),
    ) -> None:
        self._urls = [each.rstrip("/") for each in (url, *other_urls)]
        self.url = self._urls[0]
        self._login = {"name": user, "password": password or ""} if user else None
        self._sessions = 0
        self._requests = itertools.count(1)
        self._refusal: LoginError | None = None
        self._lock = threading.Lock()
        self._trust, self._has_proxy = trust(url, ca), bool(proxy_for(url))
        self._idle: list[tuple[HTTPConnection, float]] = []
        try:
            self._http = httpx.Client(
                verify=self._trust,
                trust_env=not is_loopback(url),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=16),
                headers={"Accept": "application/json", "Accept-Encoding": "identity"},
            )
        except (ImportError, ValueError, httpx.InvalidURL):
            raise ConfigError(
                "cannot use the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY. Give it as "
                "http://host:port, or for socks5:// run: pip install socksio"
            ) from None

    def json(self, method: str, *path: str, has: str | None = None, **options: Any) -> Any:
        """Return the answer. If it is an object, it must have the key `has`."""
        return self._answer(method, path, partial(self._send, method, path, **options)).json(has)

    def rows(self, method: str, *path: str, **options: Any) -> list[Any]:
        """Return the answer, which must be a list."""
        if isinstance(found := self.json(method, *path, **options), list):
            return found
        raise UnavailableError(f"{self.url} does not answer as CouchDB does")

    def request(self, method: str, *path: str, **options: Any) -> bytes:
        return self._answer(method, path, partial(self._send, method, path, **options)).body

    def upload(self, *path: str, params: dict[str, int], data: memoryview) -> None:
        """PUT a body straight from the caller's buffer. httpx copies, at a third of the speed."""
        if self._has_proxy:
            self.json("PUT", *path, has="ok", params=params, content=bytes(data))
        else:
            self._answer("PUT", path, partial(self._exchange, "PUT", path, params, data)).json("ok")

    def download(self, *path: str, params: dict[str, int], into: memoryview) -> None:
        """GET a body of a known size straight into the caller's buffer."""
        if self._has_proxy:
            body = self.request("GET", *path, params=params, limit=len(into), kind=BYTES)
            self._require_size(len(body), into)
            into[:] = body
        else:
            self._answer("GET", path, partial(self._exchange, "GET", path, params, into))

    def close(self) -> None:
        self._http.close()
        self._close_idle()

    def _answer(self, method: str, path: tuple[str, ...], send: Callable[[], Answer]) -> Answer:
        """Send a request in the session, and return its answer if that is a success."""
        expired = 0
        # A server that restarts forgets its sessions, and may do so again while we renew ours.
        for _ in range(MAX_SESSIONS if self._login else 1):
            session = self._log_in(expired) if self._sessions == expired else self._sessions
            answer = send()
            if not (answer.status == 401 and answer.reason):
                break
            expired = session
        accepted = (200, 201, 202) if len(path) == 1 else (200, 201)
        if answer.status in accepted and answer.is_servers:
            return answer
        raise answer.error(f"{method} /{'/'.join(path)}")

    def _log_in(self, expired: int) -> int:
        with self._lock:
            if self._refusal:
                raise self._refusal
            if self._login and self._sessions == expired:
                self._http.cookies.clear()  # One of another address would be sent with chunks.
                answer = self._open_session()
                if answer.status in (401, 403) and answer.reason:
                    self._refusal = answer.refused_login(self._login["name"])
                    raise self._refusal
                if answer.status != 200:
                    raise UnavailableError(str(answer.error("a login")))
                answer.json("ok")
                self._sessions += 1
            return self._sessions

    def _open_session(self) -> Answer:
        for _ in self._urls[1:]:
            with suppress(UnavailableError):
                return self._send("POST", ("_session",), json=self._login)
        return self._send("POST", ("_session",), json=self._login)

    def _send(
        self,
        method: str,
        path: tuple[str, ...],
        *,
        wait: float = 0,
        limit: int = MAX_REPLY,
        kind: str = JSON,
        **options: Any,
    ) -> Answer:
        tried, url = self.url, self._url_of(path)
        timeout = httpx.Timeout(SILENCE_SECONDS + wait, connect=CONNECT_SECONDS)
        if next(self._requests) % REQUESTS_PER_CONNECTION == 0:
            options["headers"] = {**options.get("headers", {}), "Connection": "close"}
        parts, size = [], 0
        try:
            with self._http.stream(method, url, timeout=timeout, **options) as reply:
                is_servers = is_from_server(reply.headers.get, kind)
                for part in reply.iter_bytes():
                    parts.append(part)
                    size += len(part)
                    if size > (limit if reply.is_success and is_servers else MAX_REPLY):
                        raise BadResultError(f"/{'/'.join(path)} is larger than {limit} bytes")
        except httpx.RequestError as error:
            failure = self._unreachable(error)
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                self.url = self._urls[(self._urls.index(tried) + 1) % len(self._urls)]
            raise failure from None
        return Answer(self.url, reply.status_code, b"".join(parts), is_servers)

    def _exchange(
        self, method: str, path: tuple[str, ...], params: dict[str, int], buffer: memoryview
    ) -> Answer:
        connection, target = self._connection(), urlsplit(self._url_of(path)).path
        cookies = "; ".join(f"{each.name}={each.value}" for each in list(self._http.cookies.jar))
        try:
            body = buffer if method == "PUT" else None
            with suppress(BrokenPipeError, ConnectionResetError):  # A refusal may have come early.
                connection.request(
                    method, f"{target}?{urlencode(params)}", body, {"Cookie": cookies}
                )
            reply = connection.getresponse()
            is_servers = is_from_server(reply.getheader, BYTES if method == "GET" else JSON)
            if (method, reply.status, is_servers) == ("GET", 200, True):
                self._require_size(reply.readinto(buffer) + len(reply.read(1)), buffer)
            text = reply.read(MAX_REPLY)
        except (OSError, HTTPException, UnavailableError) as error:
            connection.close()
            self._close_idle()  # Whatever broke this one has likely broken them too.
            raise self._unreachable(error) from None
        self._idle.append((connection, time.monotonic()))
        return Answer(self.url, reply.status, text, is_servers)

    def _connection(self) -> HTTPConnection:
        with self._lock:
            while self._idle:
                connection, since = self._idle.pop()
                if time.monotonic() - since < IDLE_SECONDS:
                    return connection
                connection.close()
        parts = urlsplit(self.url)
        if parts.scheme == "http":
            return HTTPConnection(parts.netloc, timeout=SILENCE_SECONDS)
        return HTTPSConnection(parts.netloc, timeout=SILENCE_SECONDS, context=self._trust)

    def _close_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop()[0].close()

    def _url_of(self, path: tuple[str, ...]) -> str:
        return "/".join([self.url, *(quote(part, safe="") for part in path)])

    def _require_size(self, size: int, buffer: memoryview) -> None:
        if size != len(buffer):
            raise UnavailableError(f"{self.url} did not send the {len(buffer)} bytes of a chunk")

    def _unreachable(self, error: Exception) -> UnavailableError:
        cause = str(error) or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            cause = f"its certificate is not the pool's, so it got no password: {cause}"
        return UnavailableError(f"cannot reach CouchDB at {self.url} ({cause})")
