"""The default way to train: an embedded CouchDB, and agents on Ray."""

import os
import random
import re
import signal
import subprocess
import sys
from contextlib import closing

import psutil

from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.jobs import Job
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.documents import NOW
from cloud_agents.pool.pool import Pool
from tests.support.lab import losses, wait_until
from tests.support.processes import alive
from tests.support.stack import COMMAND

AGENT, COUCHDB = "ray::AgentActor", "beam.smp"
GENERATE = """
import sys
sys.modules["cloud_agents"] = sys.modules["peft"] = None
from transformers import pipeline
print(pipeline("text-generation", sys.argv[1])("1?", max_new_tokens=5)[0]["generated_text"])
"""


def assert_calm(run, output, calm):
    summary = run.summary(output)
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)
    assert losses(output) == calm["losses"]
    assert not run.family()
    return summary


def test_a_run_stays_on_loopback_and_leaves_a_model_and_no_process(spawn, config, output, calm):
    run = spawn(*config, "agents=2", command=(sys.executable, "-m", "cloud_agents.coordinator"))
    run.wait_for_step(output, 2)
    run.wait_until(lambda: (len(run.family(AGENT)), len(run.family(COUCHDB))) == (2, 1))
    sockets = [each for process in run.family() for each in process.net_connections()]
    addresses = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    connection = Connection.read(output)
    assert (output / "database/connection.json").stat().st_mode & 0o077 == 0

    summary = assert_calm(run, output, calm)
    assert f"Fauxton is at {connection.url}/_utils/" in run.log
    assert connection.password not in run.log
    assert summary["bytes_up"] > summary["bytes_down"] / 2 > 0
    answer = subprocess.check_output([sys.executable, "-c", GENERATE, output / "model"], text=True)
    assert answer.startswith("1?")
    assert (output / "metrics.png").read_bytes().startswith(b"\x89PNG")

    link = re.search(r"The jobs are at (\S+)", run.log)[1]
    opened = spawn("db", *config)
    opened.wait_until(lambda: f"Jobs: {link}" in opened.log)
    with closing(Pool.open(Connection.read(output))) as pool:
        assert CouchDBClient(pool).get_job("version-000000001").params.version == 1
    assert opened.family(COUCHDB)
    opened.process.terminate()
    assert (opened.process.wait(60), opened.family()) == (143, [])


def test_an_agent_killed_in_mid_job_leaves_the_weights_unchanged(spawn, config, output, calm):
    # A lease longer than the test: only Ray's word of the death can free the job.
    run = spawn("train", *config, "lease_seconds=600")
    run.wait_for_step(output, random.randint(1, 9))
    (agent,) = run.family(AGENT)
    with closing(Pool.open(Connection.read(output))) as pool:
        client = CouchDBClient(pool)
        while True:
            jobs, _ = client.changes(Job, client.database, NOW, 60, {"status": ["pending"]})
            agent.suspend()
            if client.get_job(jobs[0].id).status != "completed":
                break
            agent.resume()
    host = agent.parent()
    agent.kill()
    (replacement,) = run.wait_until(lambda: set(run.family(AGENT)) - {agent})
    assert replacement.parent() == host, "it was started anew, and had to import its libraries"
    assert assert_calm(run, output, calm)["jobs_reissued"] >= 1
    assert run.log.count("died, and Ray is starting another") == 1


def test_couchdb_frozen_and_then_killed_changes_nothing(spawn, config, output, calm):
    run = spawn("train", *config, "lease_seconds=2", "tensor_store=couchdb", "agents=0")
    run.wait_until(lambda: Connection.read(output))
    spawn("agent", *config)
    run.wait_for_step(output, random.randint(1, 6))
    (first,) = run.family(COUCHDB)
    first.suspend()
    frozen_at = len(losses(output))
    # With nothing to wait on, since nothing may happen: this outlasts the lease twice.
    assert psutil.wait_procs([run.process], timeout=4)[1]
    assert len(losses(output)) <= frozen_at + 1
    first.resume()
    run.wait_for_step(output, frozen_at + random.randint(2, 6))
    first.kill()
    run.wait_until(lambda: set(run.family(COUCHDB)) - {first})
    assert_calm(run, output, calm)


def test_a_killed_coordinator_takes_its_processes_along_and_resumes(spawn, config, output, calm):
    run = spawn("train", *config, "lease_seconds=600")
    run.wait_for_step(output, random.randint(5, 18))
    family = run.family()
    run.process.kill()
    wait_until(lambda: not any(map(alive, family)), 15)
    assert len(family) > 5
    assert not (output / "summary.json").exists()
    again = spawn("train", *config, "lease_seconds=600")
    assert_calm(again, output, calm)
    assert "Resuming after step" in again.log


def test_ctrl_c_saves_and_stops_and_a_second_coordinator_is_refused(spawn, config, output):
    endless = ["max_steps=9999", "save_steps=9999"]
    run = spawn("train", *config, *endless, command=COMMAND, start_new_session=True)
    run.wait_for_step(output, 1)
    second = spawn("train", *config, "max_steps=9999", "agents=0")
    assert (second.process.wait(240), "another coordinator is using" in second.log) == (1, True)
    assert run.family()
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.process.wait(60) == 130
    assert CheckpointStore(output).peek().state.step == losses(output)[-1][0]
    assert "Traceback" not in run.log
    assert not run.family()
