"""The dashboard's server. Its address has a secret, which no other site or user can know."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files

import psutil
from aiohttp import web
from aiohttp.typedefs import Handler

from cloud_agents.agent import pausing
from cloud_agents.errors import CloudAgentsError, ConfigError
from cloud_agents.launch.running import CommandRecord, running_here
from cloud_agents.pool.address import LOOPBACK
from cloud_agents.pool.http import is_loopback
from cloud_agents.reporting.causes import Cause
from cloud_agents.reporting.status import status_without_pool
from cloud_agents.watching.page import POLICY, Command, View, page, sections

FRESH_SECONDS, PATIENCE_SECONDS = 1.5, 0.5
LOOKING = View(status_without_pool(Cause("looking", "Looking at the pool…")))
HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Dashboard:
    """A dashboard looks at the pool only while a page asks, and once for all that are open."""

    def __init__(self, look: Callable[[], View], port: int, *, may_stop: bool) -> None:
        self._look, self._may_stop = look, may_stop
        self._secret = secrets.token_urlsafe(24)
        self._view, self._looked_at = LOOKING, -FRESH_SECONDS
        self._looking: asyncio.Task[None] | None = None
        self._stopping: set[int] = set()
        try:
            self._listener = socket.create_server((LOOPBACK, port))
        except OSError as error:
            raise ConfigError(
                f"cannot listen on port {port}: {error}. Give another --port."
            ) from None
        self.url = f"http://{LOOPBACK}:{self._listener.getsockname()[1]}/{self._secret}/"

    async def serve(self) -> None:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/{secret}/", self._page)
        app.router.add_get("/{secret}/page.js", self._script)
        app.router.add_get("/{secret}/sections", self._refresh)
        app.router.add_post("/{secret}/{action:pause|resume}", self._press)
        app.router.add_post("/{secret}/{action:pause|stop}/{number:[0-9]{1,8}}", self._press)
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.SockSite(runner, self._listener).start()
        await asyncio.Event().wait()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.match_info.get("secret", "").encode(errors="replace")
        has_secret = secrets.compare_digest(given, self._secret.encode())
        is_own = request.headers.get("Origin", "null") in ("null", f"http://{request.host}")
        if not (has_secret and is_own and is_loopback(f"//{request.host}")):
            raise web.HTTPNotFound(text="Open the whole address that the dashboard printed.")
        try:
            response = await handler(request)
        except (CloudAgentsError, OSError) as error:
            response = web.Response(status=409, text=str(error))
        response.headers.update(HEADERS)
        return response

    async def _page(self, _: web.Request) -> web.Response:
        await self._catch_up()
        text = page(self._sections()).encode(errors="replace")
        return web.Response(body=text, content_type="text/html", charset="utf-8")

    async def _script(self, _: web.Request) -> web.Response:
        script = (files(__package__) / "page.js").read_text("utf-8")
        return web.Response(text=script, content_type="text/javascript")

    async def _refresh(self, _: web.Request) -> web.Response:
        await self._catch_up()
        return web.json_response(self._sections())

    async def _press(self, request: web.Request) -> web.Response:
        action, number = request.match_info["action"], int(request.match_info.get("number", 0))
        if action == "pause":
            pausing.pause(number or None)
        elif action == "resume":
            pausing.resume()
        else:
            self._stop(number)
        return web.json_response(self._sections())

    def _stop(self, pid: int) -> None:
        """Signal it only once, since a second signal does not wait for the save."""
        process = next((each.process() for each in self._stoppable() if each.pid == pid), None)
        if process is None:
            raise CloudAgentsError("That is no run which this page can stop.")
        if pid not in self._stopping:
            self._stopping.add(pid)
            with suppress(psutil.NoSuchProcess):
                process.terminate()

    def _stoppable(self) -> list[CommandRecord]:
        return [each for each in running_here() if each.is_command] if self._may_stop else []

    def _sections(self) -> dict[str, str]:
        going = sorted(self._stoppable(), key=lambda e: e.folder)
        self._stopping &= {each.pid for each in going}
        commands = [Command(each.pid, each.folder, each.pid in self._stopping) for each in going]
        return sections(self._view, pausing.current_pause(), commands)

    async def _catch_up(self) -> None:
        """Look again if it is time. The buttons must work while a look waits for the pool."""

        async def look() -> None:
            self._view, self._looked_at = await asyncio.to_thread(self._look), time.monotonic()

        if self._looking and self._looking.done():
            finished, self._looking = self._looking, None
            finished.result()
        if not self._looking and time.monotonic() - self._looked_at > FRESH_SECONDS:
            self._looking = asyncio.create_task(look())
        if self._looking:
            await asyncio.wait([self._looking], timeout=PATIENCE_SECONDS)
