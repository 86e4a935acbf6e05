"""The CouchDB behind the gateway. Every request goes there with its caller's own credentials."""

import itertools
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from cloud_agents.errors import LoginError, UnavailableError

CREDENTIALS = ("Authorization", "Cookie")
# A login that is changed through the gateway is forgotten at once, and otherwise after this long.
REMEMBER_SECONDS = 2.0
MAX_REMEMBERED = 4096
LAG_SECONDS = 10  # CouchDB's own cache may keep a deleted login for half as long.
CONNECT_SECONDS, SESSION_SECONDS = 5, 30
REQUESTS_PER_CONNECTION = 100  # An old connection is slow, as `pool/http.py` explains.
SMALL_BODY = 2**16
ONE_HOP = {"connection", "expect", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
# With these a caller could name another path, or a login, behind our back.
NOT_FROM_CALLERS = ("proxy-", "x-auth-couchdb-", "x-couchdb-", "x-forwarded-for", "x-http-method")


class Login(NamedTuple):
    name: str
    roles: list[str]

    @property
    def is_admin(self) -> bool:
        return "_admin" in self.roles


class CouchDB:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._requests = itertools.count(1)
        self._logins: dict[tuple[str | None, ...], tuple[Login, float]] = {}
        self._deleted: dict[str, float] = {}

    async def connected(self, _: web.Application) -> AsyncIterator[None]:
        """Keep a session for as long as the application runs."""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),  # A jar would lend one caller's login to the next.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )
        async with self._session:
            yield

    async def login_of(self, request: web.Request) -> Login:
        """Ask CouchDB who the caller is. A chunk takes less time than that, so it is remembered."""
        key, logins = tuple(map(request.headers.get, CREDENTIALS)), self._logins
        login, until = logins.get(key, (None, 0.0))
        if login and time.monotonic() < until:
            return login
        headers = {name: request.headers[name] for name in CREDENTIALS if name in request.headers}
        if not headers:
            raise LoginError("this needs a login of the pool")
        try:
            async with self._session.get(
                f"{self._url}/_session",
                headers=headers | _peer(request),
                timeout=aiohttp.ClientTimeout(SESSION_SECONDS),
            ) as reply:
                if reply.status >= 500:
                    raise UnavailableError(f"CouchDB answers {reply.status}")
                user = (await reply.json(content_type=None)).get("userCtx", {})
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _unavailable(error) from None
        if not self._is_current_login(user.get("name")):
            raise LoginError("this needs a login of the pool")
        if len(logins) >= MAX_REMEMBERED:
            logins.clear()
        login = Login(user["name"], user["roles"])
        logins[key] = login, time.monotonic() + REMEMBER_SECONDS
        return login

    async def accepts(self, request: web.Request) -> bool:
        """Say whether CouchDB takes the name and password in the body of a small request."""
        body, kind = await request.read(), {"Content-Type": request.content_type}
        try:
            async with self._session.post(
                f"{self._url}/_session", data=body, headers=kind | _peer(request)
            ) as reply:
                if reply.ok:
                    return self._is_current_login((await reply.json(content_type=None)).get("name"))
                return reply.status != 401
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _unavailable(error) from None

    async def forward(self, request: web.Request) -> web.StreamResponse:
        """Pass a request on, and its answer back, without holding a large body of either."""
        headers = _passed_on(request.headers, NOT_FROM_CALLERS)
        headers.update(_peer(request))
        if next(self._requests) % REQUESTS_PER_CONNECTION == 0:
            headers["Connection"] = "close"
        body: object = request.content if request.body_exists else None
        if 0 < (request.content_length or 0) <= SMALL_BODY:
            body = await request.read()
        url = URL(self._url + request.rel_url.raw_path_qs, encoded=True)
        try:
            reply = await self._session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _unavailable(error) from None
        async with reply:
            if request.method != "GET" and request.path.startswith(("/_users", "/_node")):
                self._logins = {}  # A question that is under way then answers only its caller.
                if reply.ok:
                    self._note_change(request.path.partition(":")[2], request.method)
            return await _relay(request, reply)

    def _is_current_login(self, name: str | None) -> bool:
        return name is not None and time.monotonic() >= self._deleted.get(name, 0)

    def _note_change(self, name: str, method: str) -> None:
        now = time.monotonic()
        self._deleted = {each: until for each, until in self._deleted.items() if until > now}
        self._deleted[name] = now + LAG_SECONDS if method == "DELETE" else 0


async def _relay(request: web.Request, reply: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = _passed_on(reply.headers, ())
    if reply.content.is_eof():  # All of it is here, so one write will do.
        return web.Response(status=reply.status, headers=headers, body=await reply.read())
    response = web.StreamResponse(status=reply.status, headers=headers)
    with suppress(aiohttp.ClientError, ConnectionError):
        await response.prepare(request)
        async for part in reply.content.iter_any():
            await response.write(part)
        return response
    if request.transport:  # Half an answer must not look like a whole one.
        request.transport.abort()
    return response


def _passed_on(headers: Mapping[str, str], refused: tuple[str, ...]) -> CIMultiDict[str]:
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if name.lower() not in ONE_HOP and not name.lower().startswith(refused)
    )


def _peer(request: web.Request) -> dict[str, str]:
    """CouchDB locks out a login by its caller's address, which must not be ours for everyone."""
    return {"X-Forwarded-For": request.remote} if request.remote else {}


def _unavailable(error: Exception) -> UnavailableError:
    return UnavailableError(f"the gateway cannot reach CouchDB ({type(error).__name__})")
