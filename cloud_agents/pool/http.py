"""Requests to CouchDB or its gateway, in a session, with every failure as one of our errors."""

import ipaddress
import itertools
import os
import ssl
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http.client import HTTPException
from json import dumps
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import urllib3

from cloud_agents.errors import (
    BadResultError,
    ConfigError,
    LoginError,
    StoreError,
    UnavailableError,
)
from cloud_agents.pool.responses import JSON, Response, is_from_server
from cloud_agents.system import machine

CONNECT_SECONDS = 5
SILENCE_SECONDS = 30
IDLE_SECONDS = 20  # A router may forget an idle connection, and tell neither end.
MAX_SESSIONS = 5
# CouchDB serves a connection with one Erlang process, in whose mailbox unread messages gather.
# Every request then searches through them, so connections must not grow old.
REQUESTS_PER_CONNECTION = 100
MAX_REPLY = 64 * 2**20
PIECE_BYTES = 2**18  # A body is sent in pieces, each with a timeout of its own.
SMALL_BYTES = 2**14  # A body of this size fits in the socket's buffer, so it never waits.
LEAST_ROOM = 2**20  # With less on its disk, CouchDB only dies again and again.
ONLY_TLS = "beyond loopback a pool speaks only TLS, so its address must begin with https://"
AUTHORITY_NAME, POOL_NAME = "Cloud Agents pool authority", "cloud-agents-pool.invalid"


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tls_options(ca: str | None) -> dict[str, Any]:
    if not ca:
        file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        file = file or (None if folder else certifi.where())
        return {"ssl_context": ssl.create_default_context(cafile=file, capath=folder)}
    (own := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)).load_verify_locations(cadata=ca)
    if any(AUTHORITY_NAME in str(each["subject"]) for each in own.get_ca_certs()):
        # A pool's own authority signs for nobody else, so the pool is known at any address.
        return {"ssl_context": own, "server_hostname": POOL_NAME}
    return {"ssl_context": ssl.create_default_context(cadata=ca)}


def _client(url: str, tls: Mapping[str, Any]) -> urllib3.PoolManager:
    """Return a client of one connection, through the proxy that the environment names for `url`."""
    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or is_loopback(url) or proxy_bypass(parts.netloc):
        return urllib3.PoolManager(**tls)
    try:
        if proxy.startswith("socks"):
            from urllib3.contrib.socks import SOCKSProxyManager

            return SOCKSProxyManager(proxy.replace("socks5:", "socks5h:"), **tls)
        place = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=place.auth and unquote(place.auth))
        return urllib3.ProxyManager(place.url, proxy_headers=login, **tls)
    except (ImportError, ValueError):
        raise ConfigError(
            "cannot use the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY. Give it as "
            "http://host:port, or for socks5:// run: pip install pysocks"
        ) from None


class Server:
    """This is the pool's address.

    Threads may share it, since each request has a connection of its own. While the address cannot
    be reached, the `other_urls` take its place in turn. A pool of this machine has a `folder`.
    """

    def __init__(
        self,
        url: str,
        user: str | None,
        password: str | None,
        ca: str | None,
        other_urls: Sequence[str] = (),
        folder: Path | None = None,
    ) -> None:
        self._folder = folder
        self._urls = [each.rstrip("/") for each in (url, *other_urls)]
        self.url = self._urls[0]
        self._login = {"name": user, "password": password or ""} if user else None
        self._sessions = 0
        self._requests = itertools.count(1)
        self._refusal: LoginError | None = None
        self._lock = threading.Lock()
        self._tls = _tls_options(ca) if any(u.startswith("https:") for u in self._urls) else {}
        self._cookies: dict[str, str] = {}
        self._idle: list[tuple[urllib3.PoolManager, str, float]] = []

    def json(self, method: str, *path: str, has: str | None = None, **options: Any) -> Any:
        """Return the answer. If it is an object, it must have the key `has`."""
        return self.request(method, *path, **options).json(has)

    def rows(self, method: str, *path: str, **options: Any) -> list[Any]:
        """Return the answer, which must be a list."""
        if isinstance(found := self.json(method, *path, **options), list):
            return found
        raise UnavailableError(f"{self.url} does not answer as CouchDB does")

    def ask_gateway(self, path: str, has: str) -> dict[str, Any]:
        """Return a gateway's answer. It is empty from CouchDB itself, which refuses the path."""
        try:
            return dict(self.json("GET", path, has=has))
        except UnavailableError:
            raise
        except StoreError:
            return {}

    def request(self, method: str, *path: str, **options: Any) -> Response:
        """Send a request in the session, and return its answer if that is a success."""
        try:
            return self._in_session(method, path, options)
        except UnavailableError:
            if self._folder and machine.free_disk(self._folder) < LEAST_ROOM:
                raise UnavailableError(
                    f"the pool's disk is full. Make room in {self._folder}"
                ) from None
            raise

    def _in_session(self, method: str, path: tuple[str, ...], options: dict[str, Any]) -> Response:
        expired = 0
        # A server that restarts forgets its sessions, and may do so again while we renew ours.
        for _ in range(MAX_SESSIONS if self._login else 1):
            session = self._log_in(expired) if self._sessions == expired else self._sessions
            answer = self._send(method, path, **options)
            if not (answer.status == 401 and answer.reason):
                break
            expired = session
        accepted = (200, 201, 202) if len(path) == 1 else (200, 201)
        if answer.status in accepted and answer.is_servers:
            return answer
        raise answer.error(f"{method} /{'/'.join(path)}")

    def close(self) -> None:
        """Close the idle connections. A later request opens a new one."""
        self._idle.clear()  # urllib3 closes the connection of a client that is dropped.

    def _log_in(self, expired: int) -> int:
        with self._lock:
            if self._refusal:
                raise self._refusal
            if self._login and self._sessions == expired:
                self._cookies.clear()
                answer = self._open_session()
                if answer.status in (401, 403) and answer.reason:
                    self._refusal = answer.refused_login(self._login["name"])
                    raise self._refusal
                if answer.status != 200:
                    raise UnavailableError(str(answer.error("a login")))
                answer.json("ok")
                self._sessions += 1
            return self._sessions

    def _open_session(self) -> Response:
        for _ in self._urls[1:]:
            with suppress(UnavailableError):
                return self._send("POST", ("_session",), json=self._login)
        return self._send("POST", ("_session",), json=self._login)

    def _send(
        self,
        method: str,
        path: tuple[str, ...],
        *,
        params: Mapping[str, object] | None = None,
        json: object = None,
        content: bytes | memoryview = b"",
        kind: str = JSON,
        wait: float = 0,
        limit: int = MAX_REPLY,
        into: memoryview | None = None,
    ) -> Response:
        """Send `json`, or `content` of a `kind`. A GET expects that kind, and may fill `into`."""
        url = self.url
        target = "/".join([url, *(quote(part, safe="") for part in path)])
        body = memoryview(
            content
            if json is None
            else dumps(json, separators=(",", ":"), allow_nan=False).encode()
        )
        cookies = "; ".join(list(self._cookies.values()))
        headers = {"Accept": JSON} | ({"Cookie": cookies} if cookies else {})
        if body:
            headers |= {"Content-Type": kind, "Content-Length": str(len(body))}
        # urllib3 sends a body under the timeout for connecting.
        connect = SILENCE_SECONDS if len(body) > SMALL_BYTES else CONNECT_SECONDS
        pieces = [body[at : at + PIECE_BYTES] for at in range(0, len(body), PIECE_BYTES)]
        client, is_new = self._take(url)
        try:
            with client.urlopen(
                method,
                f"{target}?{urlencode(params)}" if params else target,
                body=pieces or None,
                headers=headers,
                timeout=urllib3.Timeout(connect=connect, read=SILENCE_SECONDS + wait),
                retries=False,
                redirect=False,
                preload_content=False,
            ) as reply:
                is_servers = is_from_server(reply.headers.get, kind if method == "GET" else JSON)
                if not (reply.status == 200 and is_servers):
                    limit, into = MAX_REPLY, None
                text = reply.read(limit + 1) if into is None else _read_into(reply, into)
                if len(text) > limit:
                    raise BadResultError(f"/{'/'.join(path)} is larger than {limit} bytes")
        except (urllib3.exceptions.HTTPError, HTTPException, OSError) as error:
            self.close()  # Whatever broke this connection has likely broken the others too.
            if is_new and not wait:  # A long poll can time out at a good address.
                self.url = self._urls[(self._urls.index(url) + 1) % len(self._urls)]
            raise _unreachable(url, error) from None
        for cookie in reply.headers.getlist("Set-Cookie"):
            self._cookies[cookie.partition("=")[0]] = cookie.partition(";")[0]
        if next(self._requests) % REQUESTS_PER_CONNECTION:
            self._idle.append((client, url, time.monotonic()))
        return Response(url, reply.status, text, is_servers)

    def _take(self, url: str) -> tuple[urllib3.PoolManager, bool]:
        """Return a client for one request, and whether it is new."""
        with suppress(IndexError):
            while True:
                client, its_url, since = self._idle.pop()
                if its_url == url and time.monotonic() - since < IDLE_SECONDS:
                    return client, False
        return _client(url, self._tls), True


def _read_into(reply: Any, buffer: memoryview) -> bytes:
    """Fill the buffer from the socket. urllib3's own `readinto` copies, and is a quarter slower."""
    raw = reply._original_response
    if raw.readinto(buffer) + len(raw.read(1)) != len(buffer):
        raise HTTPException(f"it did not send the {len(buffer)} bytes of a chunk")
    reply.release_conn()
    return b""


def _unreachable(url: str, error: Exception) -> UnavailableError:
    cause = str(error.__cause__ or error) or type(error).__name__
    if "certificate has expired" in cause or "certificate is not yet valid" in cause:
        cause = (
            f"its certificate is not valid on {time.strftime('%Y-%m-%d')}, which is the date here. "
            "Set the clock right, on this machine or the pool's. If both are, renew the certificate"
        )
    elif "CERTIFICATE_VERIFY_FAILED" in cause:
        cause = f"its certificate is not the pool's, so it got no password: {cause}"
    elif url.startswith("http:") and not is_loopback(url) and "Connection aborted" in str(error):
        cause = f"it hung up. If it is a gateway: {ONLY_TLS}"
    return UnavailableError(f"cannot reach CouchDB at {url} ({cause})")
