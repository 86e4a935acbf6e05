"""An answer that is not the pool's own is an outage, and a refusal that is gives its reason."""

import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cloud_agents.errors import LoginError, StoreError, UnavailableError
from cloud_agents.pool.couch import CouchDocuments
from cloud_agents.pool.http import Server
from cloud_agents.transport.chunks import Blob
from cloud_agents.transport.objects import Attachments, ObjectChunks
from cloud_agents.transport.stores import GatewayChunks

HTML, JSON = ("text/html", b"<html>Sign in</html>"), ("application/json", b'{"message": "Sign in"}')
BLOB = Blob("area", "a", len(HTML[1]))


@contextmanager
def answering(status, kind, body, *, user=None):
    """A client of a server that has one answer to everything, and reads no large request."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(min(2**16, int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = answer  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        with closing(Server(f"http://127.0.0.1:{proxy.server_port}", user, "a", None)) as server:
            yield server
        proxy.shutdown()


def calls(server):
    documents = CouchDocuments(server, "pool")
    yield from [
        lambda: documents.create_database("db", "jobs"),
        lambda: documents.drop_database("db"),
        lambda: documents.databases(""),
        lambda: documents.get("db", "a"),
        lambda: documents.put("db", {"_id": "a"}),
        lambda: documents.add("db", [{"_id": "a"}]),
        lambda: documents.changes("db", "0", 0),
    ]
    for chunks in (GatewayChunks(server), ObjectChunks(Attachments(documents))):
        yield lambda chunks=chunks: chunks.create_area("area")
        yield lambda chunks=chunks: chunks.put(BLOB, 0, memoryview(HTML[1]))
        yield lambda chunks=chunks: chunks.get(BLOB, 0, memoryview(bytearray(BLOB.size)))


@pytest.mark.parametrize("user", [None, "ann"])
@pytest.mark.parametrize("page", [HTML, JSON], ids=["html", "json"])
@pytest.mark.parametrize("status", [200, 401, 403, 404])
def test_a_proxys_own_page_is_an_outage_whatever_was_asked(status, page, user):
    with answering(status, *page, user=user) as server:
        for call in calls(server):
            with pytest.raises(UnavailableError):
                call()


def test_a_proxys_limit_on_bodies_is_named_with_what_to_raise_it_to():
    blob = Blob("area", "a", 2**21)
    with answering(413, *HTML) as server, pytest.raises(StoreError, match="bodies to 3 MB"):
        GatewayChunks(server).put(blob, 0, memoryview(bytes(blob.size)))


def test_a_login_that_is_locked_out_gets_the_servers_reason():
    reason = "Account is temporarily locked due to multiple authentication failures"
    body = json.dumps({"error": "forbidden", "reason": reason}).encode()
    with answering(403, JSON[0], body, user="ann") as server, pytest.raises(LoginError) as caught:
        server.json("GET", "_all_dbs")
    assert reason in str(caught.value) and "COUCHDB_PASSWORD" not in str(caught.value)
