"""Coordinators and agents that share only a CouchDB, and are killed or frozen."""

import random

from cloud_agents.couchdb_client import CouchDBClient
from tests.support.lab import wait_until


def running_job(lab, name):
    """The job that the named agent is at, if any."""
    running = [job for job in lab.jobs() if job["status"] == "running"]
    return next((job for job in running if f".{name}." in job["agent"]), None)


def freeze_in_mid_job(lab, agent, name):
    def caught():
        agent.process.suspend()
        if not (job := running_job(lab, name)):
            agent.process.resume()
        return job

    return wait_until(caught)


def freeze_until_it_loses_a_job(lab, agent, name):
    """A result may be on its way as the agent freezes. Then the next job is tried."""

    def ending(job):
        status = lab.client.get_job(job["_id"]).status
        return status != "running" and status

    def lost():
        job = freeze_in_mid_job(lab, agent, name)
        status = wait_until(lambda: ending(job))
        agent.process.resume()
        return status == "cancelled"

    wait_until(lost)


def test_agents_frozen_killed_and_told_to_leave_change_nothing(lab, spawn, calm):
    def join(name):
        return spawn("agent", *lab.command_line(), "--name", name, "--threads", 1)

    first, second = join("first"), join("second")
    wait_until(lambda: len(lab.client.get_active_agents()) == 2)
    run = lab.start(lease_seconds=2)
    wait_until(lambda: len(lab.losses()) >= random.randint(1, 4))

    freeze_until_it_loses_a_job(lab, first, "first")
    freeze_in_mid_job(lab, second, "second")
    second.process.kill()
    job = freeze_in_mid_job(lab, first, "first")
    first.process.terminate()
    first.process.resume()
    assert first.process.wait(60) == 143
    assert lab.pool.documents.get(lab.pool.name, job["agent"])["state"] == "left"

    assert not run.done()
    lab.add_agent()
    summary = run.result(120)
    assert (summary["weights_sha256"], lab.losses()) == (calm["weights_sha256"], calm["losses"])
    assert summary["jobs_reissued"] >= 2


def test_a_standby_takes_over_and_the_old_leader_wakes_to_change_nothing(lab, spawn, calm):
    def everything():
        files = {path: path.read_bytes() for path in lab.output.rglob("*") if path.is_file()}
        return files, lab.jobs(), lab.pool.chunks("folder").areas(lab.client.database[:-4])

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
