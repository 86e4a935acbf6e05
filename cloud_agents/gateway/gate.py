"""The check of every request: who calls, from where, and whether that role may ask this."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from cloud_agents.errors import ForbiddenError, LoginError
from cloud_agents.gateway import allowlist
from cloud_agents.gateway.connections import Connections, is_local
from cloud_agents.gateway.couchdb import CouchDB
from cloud_agents.pool.http import is_loopback

SAVE_SECONDS = 30
REFUSAL_SECONDS = 1.0  # So a connection can try one password a second.


class LoginActivity:
    """These are the times at which each login last had a request open."""

    def __init__(self, path: Path) -> None:
        self._path, self._open = path, Counter[str]()
        self._last: dict[str, float] = {}
        with suppress(OSError, ValueError):
            self._last = json.loads(path.read_bytes())

    @contextmanager
    def during(self, login: str) -> Iterator[None]:
        is_new, self._last[login] = login not in self._last, time.time()
        self._open[login] += 1
        if is_new:
            self._save()
        try:
            yield
        finally:
            self._open[login] -= 1
            self._last[login] = time.time()

    def seconds_ago(self) -> dict[str, float]:
        ago = {name: round(time.time() - at, 1) for name, at in self._last.items()}
        return ago | dict.fromkeys(+self._open, 0)

    async def keep(self) -> NoReturn:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            self._save()

    def _save(self) -> None:
        with suppress(OSError):
            self._path.write_text(json.dumps(self._last), "utf-8")


def gate(couchdb: CouchDB, connections: Connections, sightings: LoginActivity) -> Middleware:
    """Return the check that lets a request through only if its caller's role may make it."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_here = is_local(request.remote)
        if not (request.secure or is_here or is_loopback(f"//{request.host}")):
            if request.transport:  # It has found a container's --local-port from outside.
                request.transport.abort()
            raise ForbiddenError("beyond loopback the pool speaks only TLS")
        if allowlist.is_allowed(request, allowlist.ANYONE if request.secure else allowlist.LOCAL):
            if request.method == "POST" and not await couchdb.accepts(request):
                await asyncio.sleep(REFUSAL_SECONDS)
                raise LoginError("Name or password is incorrect.")
            return await handler(request)
        try:
            login = await couchdb.login_of(request)
        except LoginError:
            await asyncio.sleep(REFUSAL_SECONDS if "Authorization" in request.headers else 0)
            raise
        connections.mark_logged_in(request)
        may_do_anything = login.is_admin and (is_here or not request.secure)
        rules = allowlist.ADMIN if login.is_admin else allowlist.AGENT
        if not (may_do_anything or allowlist.is_allowed(request, rules)):
            raise ForbiddenError("the pool does not pass this request on")
        with sightings.during(login.name):
            return await handler(request)

    return check
