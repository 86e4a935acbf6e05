from contextlib import closing

import pytest

from cloud_agents.errors import LoginError
from cloud_agents.pool.http import Server
from tests.support.lab import PASSWORD


def watched(server, monkeypatch, forget=0):
    """The paths that it asks for. The first `forget` sessions are lost as soon as they begin."""
    paths, send = [], server._send

    def note(method, path, **options):
        paths.append(path[0])
        reply = send(method, path, **options)
        if paths.count("_session") <= forget:
            server._http.cookies.clear()
        return reply

    monkeypatch.setattr(server, "_send", note)
    return paths


def test_a_session_that_is_lost_twice_in_a_row_is_renewed(couchdb_url, monkeypatch):
    with closing(Server(couchdb_url, "admin", PASSWORD, None)) as server:
        paths = watched(server, monkeypatch, forget=2)
        for _ in range(2):
            server.json("GET", "_all_dbs")
    assert paths == ["_session", "_all_dbs"] * 3 + ["_all_dbs"]


def test_a_refused_password_is_never_sent_again(couchdb_url, monkeypatch):
    with closing(Server(couchdb_url, "admin", "wrong", None)) as server:
        paths = watched(server, monkeypatch)
        for _ in range(2):
            with pytest.raises(LoginError):
                server.json("GET", "_all_dbs")
    assert paths == ["_session"]
