"""The mapped store over HTTP, under CouchDB's logins and the same rules as its validators."""

import asyncio
import os
import re
import shutil
import threading
import time
from collections.abc import Awaitable
from contextlib import suppress

from aiohttp import web

from cloud_agents.errors import ConflictError, DiskError, ForbiddenError, InputError
from cloud_agents.gateway.couchdb import CouchDB, Login
from cloud_agents.transport.chunks import CHUNK_BYTES, GATEWAY_PATH, Blob, disk_errors
from cloud_agents.transport.mapped import MappedStore
from cloud_agents.transport.store_folder import store_id

NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,199}")
NUMBER = re.compile(r"[0-9]{1,15}")
LEAST_CHUNK_BYTES = 2**16
SILENCE_SECONDS = 60
CHUNK_SECONDS = 600  # An open file keeps its space, so no transfer may hold one for ever.
DONE = {"ok": True}


class TooLargeError(InputError):
    """A body is larger than its chunk."""


class ChunkRoutes:
    """Serves chunks. A login may hold `login_bytes`, or half of the disk's free space."""

    def __init__(self, store: MappedStore, couchdb: CouchDB, login_bytes: int | None) -> None:
        self._store, self._couchdb = store, couchdb
        self._login_bytes = login_bytes or shutil.disk_usage(store.folder).free // 2
        self._allocating = threading.Lock()

    def routes(self) -> list[web.RouteDef]:
        root = f"/{GATEWAY_PATH}"
        return [
            web.get(root, self._identify),
            web.get(root + "/_areas", self._list_areas),
            web.put(root + "/{area}", self._create_area),
            web.delete(root + "/{area}", self._drop_area),
            web.put(root + "/{area}/{name}/{index}", self._put),
            web.get(root + "/{area}/{name}/{index}", self._get, allow_head=False),
        ]

    async def _identify(self, _: web.Request) -> web.Response:
        return web.json_response({"gateway": "cloud-agents", "store": store_id(self._store.folder)})

    async def _list_areas(self, request: web.Request) -> web.Response:
        return web.json_response(self._store.areas(request.query.get("prefix", "")))

    async def _create_area(self, request: web.Request) -> web.Response:
        self._store.create_area(_name(request, "area"))
        return web.json_response(DONE)

    async def _drop_area(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(self._store.drop_area, _name(request, "area"))
        return web.json_response(DONE)

    async def _get(self, request: web.Request) -> web.StreamResponse:
        await self._require_member(request)
        blob, index = _chunk(request)
        stored, response = self._store.open(blob), web.StreamResponse()
        with stored.file, suppress(ConnectionError):
            stored.require(index)
            response.content_length = size = blob.length(index)
            await response.prepare(request)
            if (link := request.transport) and not link.is_closing():
                start = blob.span(index).start
                sending: Awaitable[object]
                if request.secure:  # There, asyncio's sendfile copies 16 KB at a time.
                    chunk = os.pread(stored.file.fileno(), size, start)
                    sending = response.write(chunk)
                else:
                    sending = asyncio.get_running_loop().sendfile(link, stored.file, start, size)
                try:
                    await asyncio.wait_for(sending, CHUNK_SECONDS)
                except TimeoutError:
                    link.abort()
        return response

    async def _put(self, request: web.Request) -> web.Response:
        """Write a chunk into its place as it comes. It counts only once all of it has come."""
        login = await self._require_member(request)
        blob, index = _chunk(request)
        if not (login.is_admin or blob.name.startswith(f"{login.name}.")):
            raise ForbiddenError("an agent writes only chunks whose id begins with its login")
        size, sent = blob.length(index), request.content_length
        if sent != size:
            kind = TooLargeError if (sent or 0) > size else InputError
            raise kind(f"this chunk has {size} bytes, and Content-Length must say so")
        if not self._store.has(blob):
            await asyncio.to_thread(self._allocate, blob, login)
        # A chunk that is there stays as it is: an earlier try arrived, and its reply did not.
        with suppress(ConflictError), self._store.writing(blob) as stored:
            done, deadline = 0, time.monotonic() + CHUNK_SECONDS
            while done < size:
                part = await _next_part(request, deadline)
                with disk_errors(self._store.folder):
                    stored.write(index, done, part)
                done += len(part)
            stored.commit(index)
        return web.json_response(DONE)

    def _allocate(self, blob: Blob, login: Login) -> None:
        with self._allocating:
            is_capped = not (login.is_admin or self._store.has(blob))
            if is_capped and self._store.bytes_of(f"{login.name}.") + blob.size > self._login_bytes:
                raise DiskError(
                    f"the login {login.name} may hold {self._login_bytes / 1e9:.3g} GB in the "
                    "tensor store. Make room on the pool's disk, or raise the gateway's --login-gb"
                )
            self._store.allocate(blob)

    async def _require_member(self, request: web.Request) -> Login:
        """An area's name begins with its pool's, which has no dash in it."""
        login = await self._couchdb.login_of(request)
        pool = _name(request, "area").partition("-")[0]
        if not (login.is_admin or f"{pool}-agent" in login.roles):
            raise ForbiddenError(f"the login {login.name} is no agent of the pool {pool}")
        return login


async def _next_part(request: web.Request, deadline: float) -> bytes:
    with suppress(TimeoutError, ConnectionError):
        async with asyncio.timeout(min(SILENCE_SECONDS, deadline - time.monotonic())):
            if part := (await request.content.readchunk())[0]:
                return part
    raise InputError("only part of the chunk came, so none of it counts")


def _chunk(request: web.Request) -> tuple[Blob, int]:
    texts = request.match_info["index"], *map(request.query.get, ("size", "chunk_bytes"))
    numbers = [int(text) for text in texts if text and NUMBER.fullmatch(text)]
    if len(numbers) < len(texts):
        raise InputError("a chunk needs its index, size and chunk_bytes, as whole numbers")
    index, size, chunk_bytes = numbers
    if not LEAST_CHUNK_BYTES <= chunk_bytes <= CHUNK_BYTES:
        raise InputError(f"chunk_bytes must be from {LEAST_CHUNK_BYTES} to {CHUNK_BYTES}")
    recurring = request.query.get("recurring") == "1"
    blob = Blob(_name(request, "area"), _name(request, "name"), size, chunk_bytes, "", recurring)
    if index >= blob.chunks:
        raise InputError(f"{blob.name} has only {blob.chunks} chunks")
    return blob, index


def _name(request: web.Request, part: str) -> str:
    """Return a part of the path. Only text that passes here becomes a file's name."""
    if not NAME.fullmatch(name := request.match_info[part]):
        raise InputError(f"the {part} may have only a-z, 0-9, _, . and -, and begins with no sign")
    return name
