"""The gateway of a standing pool: only TLS, and only what each role needs."""

import asyncio
import ipaddress
import json
import ssl
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from cloud_agents.errors import ConfigError, ForbiddenError, LoginError
from cloud_agents.gateway import allowlist, certificates
from cloud_agents.gateway.anonymous import AnonymousConnections
from cloud_agents.gateway.couchdb import CouchDB
from cloud_agents.gateway.server import started
from cloud_agents.pool.address import Address
from cloud_agents.pool.connection import STORE
from cloud_agents.pool.http import POOL_NAME
from cloud_agents.pool.standing import SEEN_PATH
from cloud_agents.system import machine

SEEN = "seen.json"
SAVE_SECONDS, RENEW_SECONDS = 30, 3600
REFUSAL_SECONDS = 1.0  # So a connection can try one password a second.


class Tls:
    """This is the pool's own certificate, or the user's for callers that do not ask for ours."""

    def __init__(self, folder: Path, address: Address) -> None:
        self._folder, self._address = folder, address
        self._renew()

    def context(self) -> ssl.SSLContext:
        if abs(time.time() - self._renewed) > RENEW_SECONDS:
            with suppress(ConfigError, OSError):  # The last one serves until the files are fixed.
                self._renew()
        return self._context

    def _renew(self) -> None:
        address, self._renewed = self._address, time.time()
        own = certificates.server_context(certificates.issue(self._folder, address.hosts()))

        def choose(link: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
            if name == POOL_NAME:
                link.context = own

        context = certificates.server_context(address.cert, address.key) if address.cert else own
        context.sni_callback = choose
        self._context = context


class Sightings:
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

    async def answer(self, _: web.Request) -> web.Response:
        ago = {name: round(time.time() - at, 1) for name, at in self._last.items()}
        return web.json_response(ago | dict.fromkeys(+self._open, 0))

    async def keep(self) -> NoReturn:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            self._save()

    def _save(self) -> None:
        with suppress(OSError):
            self._path.write_text(json.dumps(self._last), "utf-8")


def gate(couchdb: CouchDB, anonymous: AnonymousConnections, sightings: Sightings) -> Middleware:
    """Return the check that lets a request through only if its caller's role may make it."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if allowlist.is_allowed(request, allowlist.ANYONE):
            if request.method == "POST" and not await couchdb.accepts(request):
                await asyncio.sleep(REFUSAL_SECONDS)
                raise LoginError("Name or password is incorrect.")
            return await handler(request)
        try:
            login = await couchdb.login_of(request)
        except LoginError:
            await asyncio.sleep(REFUSAL_SECONDS if "Authorization" in request.headers else 0)
            raise
        anonymous.welcome(request)
        rules = allowlist.ADMIN if login.is_admin else allowlist.AGENT
        if not (allowlist.is_allowed(request, rules) or (login.is_admin and _is_local(request))):
            raise ForbiddenError("the pool does not pass this request on")
        with sightings.during(login.name):
            return await handler(request)

    return check


def _is_local(request: web.Request) -> bool:
    peer = ipaddress.ip_address(request.remote or "0.0.0.0")
    return (getattr(peer, "ipv4_mapped", None) or peer).is_loopback


async def serve(folder: Path, couchdb_url: str) -> None:
    address, couchdb, anonymous = Address.read(folder), CouchDB(couchdb_url), AnonymousConnections()
    tls, sightings = Tls(folder, address), Sightings(folder / SEEN)
    app = web.Application(middlewares=[gate(couchdb, anonymous, sightings)])
    app.add_routes([web.get(f"/{SEEN_PATH}", sightings.answer)])
    server = (await started(app, couchdb, folder / STORE.name)).server
    assert server
    doors = (anonymous.accept(listener, server, tls.context) for listener in address.bind())
    await asyncio.gather(sightings.keep(), *doors)


if __name__ == "__main__":
    machine.keep_freed_memory()
    asyncio.run(serve(Path(sys.argv[1]), sys.argv[2]))
