"""The client's connections: proxies, fallback addresses, reuse and limits on replies."""

import base64
import os
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cloud_agents.errors import BadResultError, ConfigError, UnavailableError
from cloud_agents.launch.servers import free_port
from cloud_agents.pool import http
from cloud_agents.pool.http import Server
from tests.support.lab import wait_until

BODY = b'{"ok": true}'


@contextmanager
def serving(missing=0):
    """A server's address, its requests, and its open connections. It may cut its answers short."""
    requests, connections = [], set()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def handle(self):
            connections.add(self.client_address)
            super().handle()
            connections.remove(self.client_address)

        def do_GET(self):
            requests.append((self.client_address, self.path, self.headers))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(BODY) + missing)
            self.end_headers()
            self.wfile.write(BODY)
            self.close_connection = bool(missing)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests, connections
        server.shutdown()


def client(url, *others):
    return closing(Server(url, None, None, None, others))


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def test_a_proxy_gets_its_login_and_is_not_used_for_loopback(monkeypatch):
    with serving() as (url, requests, _):
        monkeypatch.setenv("HTTP_PROXY", url.replace("//", "//ann:a%40b@"))
        with client(url) as server:
            server.json("GET", "direct")
        monkeypatch.setattr(http, "is_loopback", lambda _: False)
        with client(behind := f"http://127.0.0.1:{free_port()}") as server:
            server.request("GET", "chunk", into=(into := memoryview(bytearray(len(BODY)))))
    assert [(path, headers["Proxy-Authorization"]) for _, path, headers in requests] == [
        ("/direct", None),
        (f"{behind}/chunk", f"Basic {base64.b64encode(b'ann:a@b').decode()}"),
    ]
    assert into == BODY


def test_a_proxy_of_an_unknown_kind_is_explained(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "ftp://127.0.0.1")
    monkeypatch.setattr(http, "is_loopback", lambda _: False)
    with pytest.raises(ConfigError, match="cannot use the proxy"):
        Server(f"http://127.0.0.1:{free_port()}", None, None, None).json("GET")


def test_the_next_address_takes_the_place_of_one_that_cannot_be_reached():
    with serving() as (url, _, _), client(f"http://127.0.0.1:{free_port()}", url) as server:
        with pytest.raises(UnavailableError, match="refused"):
            server.json("GET")
        assert server.json("GET") == {"ok": True}


def test_a_connection_is_used_again_until_it_is_old_or_idle_and_is_then_closed(monkeypatch):
    monkeypatch.setattr(http, "REQUESTS_PER_CONNECTION", 4)
    with serving() as (url, requests, connections):
        with client(url) as server:
            for _ in range(3):
                server.json("GET")
                server.request("GET", into=memoryview(bytearray(len(BODY))))
            monkeypatch.setattr(http, "IDLE_SECONDS", 0)
            server.json("GET")
            wait_until(lambda: len(connections) == 1)
        wait_until(lambda: not connections)
    peers = [peer for peer, _, _ in requests]
    assert [peers.index(peer) for peer in peers] == [0, 0, 0, 0, 4, 4, 6]


def test_a_reply_over_its_limit_is_refused():
    with serving() as (url, _, _), client(url) as server:
        with pytest.raises(BadResultError, match="larger than"):
            server.request("GET", limit=len(BODY) - 1)
        assert server.request("GET", limit=len(BODY)).body == BODY


@pytest.mark.parametrize("size", [None, len(BODY) - 1, len(BODY) + 1])
def test_a_reply_that_is_cut_short_or_does_not_fit_its_buffer_is_an_outage(size):
    with serving(missing=1) as (url, _, _), client(url) as server, pytest.raises(UnavailableError):
        server.request("GET", into=size and memoryview(bytearray(size)))
