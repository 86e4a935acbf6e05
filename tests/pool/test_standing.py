"""Which runs take the standing pool, and what an idle agent gives back."""

import os
import pty
import subprocess
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest

from cloud_agents.config import load_settings
from cloud_agents.engine.replica import Replica
from cloud_agents.errors import ConfigError
from cloud_agents.pool.connection import STANDING_FORMAT, Connection
from cloud_agents.pool.discovery import RUNNING, PoolProcess, admit, standing_pool_for
from cloud_agents.system.processes import ProcessRecord
from tests.support.lab import wait_until
from tests.support.stack import COMMAND


@pytest.fixture
def record(monkeypatch):
    monkeypatch.setenv("CLOUD_AGENTS_HOME", "home")
    (path := "home" / RUNNING).parent.mkdir(parents=True)
    places = {"url": "https://127.0.0.1:1", "fauxton_url": "http://127.0.0.1:1/_utils/"}
    Connection(format=STANDING_FORMAT, pool="p", **places).write(Path("home"))
    path.write_text(ProcessRecord.of_this_process().model_dump_json())
    return path


def takes_it(**settings):
    return bool(standing_pool_for(load_settings(settings), of_run=True))


@pytest.mark.parametrize(
    "setting",
    [
        {"pool": False},
        {"couchdb_url": "http://127.0.0.1:1"},
        {"embedded_database": "sqlite"},
        {"open_to_lan": False},
        {"tensor_store": "couchdb"},
    ],
)
def test_a_setting_keeps_a_run_off_it(record, setting):
    assert takes_it() and not takes_it(**setting)


def test_a_run_begun_off_it_stays_off_until_it_is_told(record):
    (root := Path("runs/default")).mkdir(parents=True)
    (root / "run.json").touch()
    assert not takes_it() and takes_it(pool=True)
    assert standing_pool_for(load_settings(), of_run=False)
    admit(root)
    assert takes_it()


def test_a_killed_pools_record_does_not_count(record):
    record.write_text(ProcessRecord(pid=os.getpid(), started=1).model_dump_json())
    assert not takes_it()
    with pytest.raises(ConfigError, match="no pool is up"):
        takes_it(pool=True)


def test_without_a_build_of_couchdb_it_names_the_other_ways(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    error = command("pool").err
    assert "docker compose up" in error and "COUCHDB_URL" in error


def test_a_terminal_gets_the_line_to_join_with(lab):
    reading, terminal = pty.openpty()
    subprocess.run([*COMMAND, "invite", "a", *lab.command_line()], stdout=terminal, check=True)
    token, *rest = os.read(reading, 2**16).decode().splitlines()
    assert f"cloud-agents agent --join {token}" in rest
    for descriptor in (reading, terminal):
        os.close(descriptor)


@pytest.mark.two_jobs
@pytest.mark.parametrize(("keep_seconds", "builds"), [(600, 1), (0, 2)])
def test_an_idle_agent_keeps_its_model_for_a_while_and_then_frees_it(lab, keep_seconds, builds):
    built = []

    def build(*arguments):
        built.append(weakref.ref(replica := Replica.build(*arguments)))
        return replica

    lab.add_agent(build=build, options={"keep_seconds": keep_seconds})
    lab.train(max_steps=1)
    wait_until(lambda: keep_seconds or built[0]() is None)
    lab.train(max_steps=1, learning_rate=0.1, output_dir="second")
    assert len(built) == builds


def test_a_pool_that_is_starting_is_waited_for(record, monkeypatch):
    def finish_starting(_):
        record.write_text(PoolProcess.of_this_process().model_dump_json())

    record.write_text(PoolProcess.of_this_process(is_starting=True).model_dump_json())
    monkeypatch.setattr("cloud_agents.pool.discovery.time", SimpleNamespace(sleep=finish_starting))
    assert takes_it() and '"is_starting":false' in record.read_text()


def test_a_pool_that_is_down_is_not_called_absent(record, command):
    record.unlink()
    status, invite = command("status"), command("invite", "ann")
    assert "The standing pool is down" in status.out and "The standing pool is down" in invite.err
