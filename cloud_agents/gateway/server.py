"""The gateway as a process: its routes, its refusals, and serving until it is stopped."""

import asyncio
import logging
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Handler

from cloud_agents.errors import (
    BadResultError,
    ConfigError,
    DiskError,
    ForbiddenError,
    InputError,
    LoginError,
    MissingError,
    UnavailableError,
)
from cloud_agents.gateway.certificates import Tls
from cloud_agents.gateway.chunks import ChunkRoutes, TooLargeError
from cloud_agents.gateway.connections import Connections
from cloud_agents.gateway.couchdb import CouchDB
from cloud_agents.gateway.gate import LoginActivity, gate
from cloud_agents.pool.address import LOOPBACK, Address
from cloud_agents.system import machine
from cloud_agents.system.locks import take_lock
from cloud_agents.transport.mapped import MappedStore
from cloud_agents.transport.store_folder import create_store

ANY_PATH = "/{path:(?s:.*)}"
READ_BYTES = 2**18  # As much as one read brings, so that an upload is not paused after each.
STATUSES: dict[type[Exception], tuple[int, str]] = {
    LoginError: (401, "unauthorized"),
    ForbiddenError: (403, "forbidden"),
    MissingError: (404, "not_found"),
    TooLargeError: (413, "too_large"),
    InputError: (400, "bad_request"),
    BadResultError: (422, "wrong_shape"),
    UnavailableError: (503, "unavailable"),
    DiskError: (507, "no_room"),
}

log = logging.getLogger(__name__)


class Gateway(NamedTuple):
    """A gateway keeps tensors in `store`, and its authority and whom it has seen in `state`.

    A container's host forwards its own loopback to the `local_port`, which so speaks plain HTTP.
    """

    couchdb_url: str
    store: Path
    state: Path
    address: Address
    local_port: int | None = None
    login_bytes: int | None = None

    def serve(self) -> None:
        """Serve until the process ends. All state is in files, so a kill is an ordinary stop."""
        machine.keep_freed_memory()
        create_store(self.store)
        in_use = ConfigError(f"another gateway is using {self.store}. Give each pool its own.")
        with (
            take_lock(self.store / ".gateway.lock", in_use),
            asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner,
        ):
            runner.run(self._listen())

    async def _listen(self) -> None:
        address, port, couchdb = self.address, self.local_port, CouchDB(self.couchdb_url)
        tls, sightings = Tls(self.state, address), LoginActivity(self.state / "seen.json")
        connections = Connections(tls.context)

        async def describe(_: web.Request) -> web.Response:
            seen = sightings.seconds_ago()
            return web.json_response({"urls": address.urls(), "ca": tls.for_tokens(), "seen": seen})

        app = web.Application(middlewares=[_refusals, gate(couchdb, connections, sightings)])
        app.cleanup_ctx.append(couchdb.connected)
        app.add_routes(ChunkRoutes(MappedStore(self.store), couchdb, self.login_bytes).routes())
        app.add_routes([web.get("/_pool", describe), web.route("*", ANY_PATH, couchdb.forward)])
        # A long poll ends with its caller, and a body is passed on as it came.
        options: dict[str, Any] = {"handler_cancellation": True, "auto_decompress": False}
        runner = web.AppRunner(app, access_log=None, read_bufsize=READ_BYTES, **options)
        await runner.setup()
        assert runner.server
        accept = partial(connections.accept, protocol=runner.server)
        local = Address(listen=address.listen, port=port).bind() if port else []
        listening = [*map(accept, address.bind()), *(accept(each, plain=True) for each in local)]
        urls = address.urls() or [f"http://{LOOPBACK}:{address.port}"]
        log.info("The gateway is at %s until you stop it.", " and ".join(urls))
        await asyncio.gather(sightings.keep(), *listening)


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Check the path, and answer each of our errors as CouchDB answers its own."""
    try:
        _check_path(request.rel_url.raw_path)
        return await handler(request)
    except tuple(STATUSES) as error:
        status, word = next(each for kind, each in STATUSES.items() if isinstance(error, kind))
        return web.json_response({"error": word, "reason": str(error)}, status=status)


def _check_path(path: str) -> None:
    while (decoded := unquote(path)) != path:
        path = decoded
    parts = re.split(r"[/\\]", path)
    if ".." in parts:
        raise InputError("a path may not have .. in it")
    if "_replicate" in parts:
        raise ForbiddenError("replication is off, since it makes CouchDB send requests elsewhere")
