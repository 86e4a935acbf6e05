"""Coordinators and agents that share only a CouchDB, and are killed or frozen."""

import logging
import os
import random
import re
import signal
from functools import partial

import psutil

from cloud_agents.agent.worker import Worker
from cloud_agents.couchdb_client import CouchDBClient
from tests.support.lab import wait_until


def freeze_in_mid_job(*steps):
    """From each of these steps on, the agent stops its own process in the middle of a job."""
    os.setsid()  # A stopped process is sent a hang-up if its group loses its shell.
    compute, due = Worker.compute, list(steps)

    def freezing(worker, job, fetched, on_pass):
        def freeze():
            on_pass()
            if due and job.params.step >= due[0] and job.attempt == 1:
                due.pop(0)
                signal.raise_signal(signal.SIGSTOP)

        return compute(worker, job, fetched, freeze)

    Worker.compute = freezing


def wait_until_frozen(agent):
    agent.wait_until(lambda: agent.process.status() == psutil.STATUS_STOPPED)


def statuses_of(lab, agent):
    """A claim is written beside the compute, so a frozen agent's job may still be only offered."""
    return {job["status"] for job in lab.jobs() if agent in (job["agent"], job["offered_to"])}


def test_agents_frozen_killed_and_told_to_leave_change_nothing(lab, spawn, calm, caplog):
    def join(name, *steps):
        flags = [*lab.command_line(), "--name", name, "--threads", 1]
        return spawn("agent", *flags, prepare=partial(freeze_in_mid_job, *steps))

    caplog.set_level(logging.INFO)
    step = random.randint(3, 8)
    first, second = join("first", step, step + 8), join("second", step + 4)
    wait_until(lambda: len(lab.client.get_active_agents()) == 2)
    run = lab.start(lease_seconds=2)

    wait_until_frozen(first)
    wait_until_frozen(second)
    second.process.kill()
    silent = wait_until(lambda: re.search(r"(\S+\.first\.\w+) has gone silent", caplog.text))
    wait_until(lambda: "cancelled" in statuses_of(lab, silent[1]))
    first.process.resume()
    wait_until_frozen(first)
    first.process.terminate()
    first.process.resume()
    assert first.process.wait(60) == 143
    assert lab.pool.documents.get(lab.pool.name, silent[1])["state"] == "left"

    assert not run.done()
    lab.add_agent()
    summary = run.result(120)
    assert (summary["weights_sha256"], lab.losses()) == (calm["weights_sha256"], calm["losses"])
    # A frozen job may be one that only times its agent, or may end as the agent wakes.
    assert summary["jobs_reissued"] >= 1


def test_a_standby_takes_over_and_the_old_leader_wakes_to_change_nothing(lab, spawn, calm):
    def everything():
        files = {path: path.read_bytes() for path in lab.output.rglob("*") if path.is_file()}
        return files, lab.jobs(), lab.chunks().areas(lab.client.database[:-4])

    leader = spawn("train", *lab.command_line(lease_seconds=2))
    leader.wait_until(lab.client.get_leader)
    standby = lab.start(lease_seconds=2)
    lab.add_agents(2)
    leader.wait_for_step(lab.output, random.randint(2, 12))
    leader.process.suspend()
    assert standby.result(120)["weights_sha256"] == calm["weights_sha256"]
    assert (lab.losses(), lab.client.term.term) == (calm["losses"], 2)

    before, lab.client = everything(), CouchDBClient(lab.pool, term=lab.client.term)
    leader.process.resume()
    assert leader.process.wait(120) == 0
    assert "Another coordinator has finished the run" in leader.log
    assert everything() == before
