"""The gateway as a process: its routes, its refusals, and serving until it is stopped."""

import asyncio
import re
from pathlib import Path
from typing import NoReturn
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
from cloud_agents.gateway.chunks import ChunkRoutes, TooLargeError
from cloud_agents.gateway.couchdb import CouchDB
from cloud_agents.system import machine
from cloud_agents.system.locks import take_lock
from cloud_agents.transport.mapped import MappedStore
from cloud_agents.transport.store_folder import create_store

BACKLOG = 1024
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


def serve(
    couchdb_url: str, folder: Path, address: str, port: int, login_bytes: int | None = None
) -> NoReturn:
    """Serve until the process ends. All state is in the folder, so a kill is an ordinary stop."""

    async def listen() -> NoReturn:
        runner = await started(web.Application(), CouchDB(couchdb_url), folder, login_bytes)
        await web.TCPSite(runner, address, port, backlog=BACKLOG).start()
        while True:
            await asyncio.Event().wait()

    machine.keep_freed_memory()
    create_store(folder)
    in_use = ConfigError(f"another gateway is using {folder}. Give each pool its own.")
    try:
        with take_lock(folder / ".gateway.lock", in_use):
            asyncio.run(listen())
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}:{port}: {error.strerror}") from None


async def started(
    app: web.Application, couchdb: CouchDB, store: Path, login_bytes: int | None = None
) -> web.AppRunner:
    """Add the gateway to the routes and the checks that `app` has already, and start it."""
    app.middlewares.insert(0, _refusals)
    app.cleanup_ctx.append(couchdb.connected)
    app.add_routes(ChunkRoutes(MappedStore(store), couchdb, login_bytes).routes())
    app.router.add_route("*", "/{path:(?s:.*)}", couchdb.forward)
    # A long poll ends with its caller, and a body is passed on as it came.
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        auto_decompress=False,
        read_bufsize=READ_BYTES,
    )
    await runner.setup()
    return runner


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
