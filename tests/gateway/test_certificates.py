"""A wrong clock neither breaks a pool for good, nor is taken for a wrong certificate."""

import socket
import threading
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest

from cloud_agents.errors import UnavailableError
from cloud_agents.gateway import certificates
from cloud_agents.pool.http import Server


@contextmanager
def clock_off_by(days):
    class Shifted(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(days=days)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(certificates, "datetime", Shifted)
        yield


def ask(folder, authority):
    def answer():
        with suppress(OSError), context.wrap_socket(listener.accept()[0], server_side=True) as link:
            link.recv(4096)
            link.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{}")

    context = certificates.server_context(folder / certificates.SERVER)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        with closing(Server(url, None, None, authority)) as server:
            return server.json("GET", "_up")


@pytest.mark.parametrize("days", [400, -20_000])
def test_an_authority_that_was_made_under_a_wrong_clock_serves(tmp_path, days):
    with clock_off_by(days):
        in_a_token = certificates.authority(tmp_path)
    certificates.issue(tmp_path, [])
    assert (ask(tmp_path, in_a_token), certificates.authority(tmp_path)) == ({}, in_a_token)


def test_an_earlier_authority_that_is_not_yet_valid_is_signed_again(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        dates = [datetime.now(UTC) + timedelta(days=days) for days in (370, 9999)]
        patch.setattr(certificates, "ALWAYS", dates)
        certificates.authority(tmp_path)
    certificates.issue(tmp_path, [])
    assert ask(tmp_path, certificates.authority(tmp_path)) == {}


@pytest.mark.parametrize("days", [31, -91])
def test_clocks_that_are_far_apart_are_named(tmp_path, days):
    authority = certificates.authority(tmp_path)
    with clock_off_by(days):
        certificates.issue(tmp_path, [])
    with pytest.raises(UnavailableError, match="Set the clock right"):
        ask(tmp_path, authority)
