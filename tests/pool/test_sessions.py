import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from cloud_agents.errors import LoginError
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.http import Server
from cloud_agents.pool.pool import Pool
from tests.support.lab import PASSWORD


@contextmanager
def watched(couchdb_url, password, forget=0):
    """A client, and the paths that it asks for. The first `forget` sessions are lost at once."""
    paths, methods = [], []

    class Relay(BaseHTTPRequestHandler):
        def relay(self):
            paths.append(self.path[1:])
            methods.append(self.command)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if methods.count("POST") <= forget:  # Only a login is a POST.
                del self.headers["Cookie"]
            request = {"content": body, "headers": dict(self.headers), "trust_env": False}
            reply = httpx.request(self.command, couchdb_url + self.path, **request)
            self.send_response(reply.status_code)
            self.send_header("Set-Cookie", reply.headers.get("Set-Cookie", "other=1"))
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = relay  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{relay.server_port}"
        with closing(Server(url, "admin", password, None)) as server:
            yield server, paths
        relay.shutdown()


def test_a_session_that_is_lost_twice_in_a_row_is_renewed(couchdb_url):
    with watched(couchdb_url, PASSWORD, forget=2) as (server, paths):
        for _ in range(2):
            server.json("GET", "_all_dbs")
    assert paths == ["_session", "_all_dbs"] * 3 + ["_all_dbs"]


@pytest.mark.parametrize(("user", "roles"), [("admin", ["_admin"]), (None, [])])
def test_a_lost_session_is_not_taken_for_a_login_without_roles(couchdb_url, user, roles):
    with watched(couchdb_url, PASSWORD, forget=1) as (relay, _):
        connection = Connection(url=relay.url, pool="none", user=user, password=PASSWORD)
        with closing(Pool.open(connection)) as pool:
            assert pool.roles() == roles


def test_a_refused_password_is_never_sent_again(couchdb_url):
    with watched(couchdb_url, "wrong") as (server, paths):
        for _ in range(2):
            with pytest.raises(LoginError):
                server.json("GET", "_all_dbs")
    assert paths == ["_session"]
