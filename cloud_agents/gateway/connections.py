"""Accepting connections. Until one shows a login, it may neither stay long nor crowd others out."""

import asyncio
import ipaddress
import socket
import ssl
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from aiohttp import web

MAX_ANONYMOUS = 128
ANONYMOUS_SECONDS = 20
PAUSE_SECONDS = 0.1
TLS_HANDSHAKE = b"\x16"


def is_local(peer: str | None) -> bool:
    address = ipaddress.ip_address(peer or "0.0.0.0")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Connections:
    """This accepts connections itself, since asyncio shows none before its handshake is over."""

    def __init__(self, tls: Callable[[], ssl.SSLContext]) -> None:
        self._tls = tls
        self._open: dict[tuple[str, int], socket.socket] = {}
        self._handshakes: set[asyncio.Task[None]] = set()

    async def accept(
        self, listener: socket.socket, protocol: web.Server, *, plain: bool = False
    ) -> NoReturn:
        """Speak TLS to anyone, and plain HTTP only on loopback or on a `plain` listener."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)

        async def shake_hands(link: socket.socket, peer: str) -> None:
            with suppress(OSError):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                is_plain = (plain or is_local(peer)) and await _peek(link) != TLS_HANDSHAKE
                tls = None if is_plain else self._tls()
                await loop.connect_accepted_socket(protocol, link, ssl=tls)

        while True:
            try:
                link, peer = await loop.sock_accept(listener)
            except OSError:  # The caller has left, or the process has no descriptor to spare.
                await asyncio.sleep(PAUSE_SECONDS)
                continue
            self._make_room()
            self._open[peer[:2]] = link
            loop.call_later(ANONYMOUS_SECONDS, self._dismiss, peer[:2], link)
            self._handshakes.add(task := loop.create_task(shake_hands(link, peer[0])))
            task.add_done_callback(self._handshakes.discard)
            await asyncio.sleep(0)

    def mark_logged_in(self, request: web.Request) -> None:
        """Let the request's connection stay, since it has shown a login."""
        if request.transport and (peer := request.transport.get_extra_info("peername")):
            self._open.pop(peer[:2], None)

    def _make_room(self) -> None:
        """Drop the oldest of the host that has the most. An agent is anonymous only briefly."""
        if len(self._open) >= MAX_ANONYMOUS:
            ((host, _),) = Counter(host for host, _ in self._open).most_common(1)
            self._dismiss(*next(each for each in self._open.items() if each[0][0] == host))

    def _dismiss(self, peer: tuple[str, int], link: socket.socket) -> None:
        if self._open.get(peer) is link:
            del self._open[peer]
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)


async def _peek(link: socket.socket) -> bytes:
    """Wait for the first byte, and leave it to be read."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(link, readable.set)
    await readable.wait()
    loop.remove_reader(link)
    return link.recv(1, socket.MSG_PEEK)
