import signal
from contextlib import closing

import psutil
import pytest

from cloud_agents.errors import StoreError
from cloud_agents.launch.servers import free_port, running_pool
from cloud_agents.pool.address import Address
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from tests.support.lab import wait_until
from tests.support.processes import alive


def test_a_server_that_aborts_comes_back_with_its_documents(couchdb_build, tmp_path):
    others = set(psutil.Process().children(recursive=True))
    with running_pool(tmp_path, "p", Address(port=free_port())) as (admin, _):
        ours = set(psutil.Process().children(recursive=True)) - others
        (server,) = [process for process in ours if process.name() == "beam.smp"]
        with closing(Pool.open(admin)) as pool:
            pool.documents.create_database("p", "pool")
            pool.documents.put("p", {"_id": "kept"})
            server.send_signal(signal.SIGUSR1)  # Erlang's own way to crash, with exit status 1.
            wait_until(lambda: not alive(server))
            assert RetryPolicy(seconds=60).call(pool.documents.get, "p", "kept")
    assert not any(map(alive, ours))


def test_a_server_that_cannot_start_names_its_log(tmp_path, monkeypatch):
    monkeypatch.setattr("cloud_agents.launch.servers.couchdb_home", lambda: tmp_path)
    (program := tmp_path / "bin/couchdb").parent.mkdir()
    program.write_text("#!/bin/sh\necho no such luck; exit 1\n")
    program.chmod(0o700)
    with (
        pytest.raises(StoreError, match=r"couchdb\.log"),
        running_pool(tmp_path, "p", Address(port=free_port())),
    ):
        pass
    assert (tmp_path / "database/couchdb.log").read_text() == "no such luck\n"
