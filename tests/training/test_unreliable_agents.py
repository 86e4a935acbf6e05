"""Agents that leave, hang, fail or run late change when a run ends, and nothing else."""

import itertools
import logging
import re
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from cloud_agents.agent.heartbeat import Heartbeater
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.engine.replica import Replica
from cloud_agents.errors import ForbiddenError, JobFailedError, MissingError, ProtocolError
from cloud_agents.jobs import PROTOCOL, Heartbeat, Leader, Result
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.system.clock import Clock
from tests.support.lab import begins, wait_until


def at(version, job):
    return job.job_type == "gradient_computation" and job.params.version == version


def test_an_agent_that_joins_as_the_first_jobs_are_written_does_none_twice(lab, monkeypatch):
    listening, computed = threading.Event(), []

    def before(owner, name, wait):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (wait(**k), real(*a, **k))[1])

    def until_jobs_wait(state=None, **_):
        if state == "ready":
            listening.set()
            wait_until(lambda: any(job["status"] == "pending" for job in lab.jobs()))

    def note(job, compute):
        computed.append(job)
        return compute()

    before(Heartbeater, "announce", until_jobs_wait)
    before(Scheduler, "submit", lambda: wait_until(listening.is_set))
    before(CouchDBClient, "cancel_job", lambda: wait_until(lambda: computed))
    agent = lab.add_agent(meddle=note)
    lab.train(max_steps=1)
    assert {job.offered_to for job in computed} == {agent.id}
    assert len({job.key for job in computed}) == len(computed)


def test_an_agent_preempted_again_and_again_uses_up_no_retries(lab, calm):
    preempted, agents = [], []

    def preempt(job, compute):
        if at(2, job) and len(preempted) < 5:
            preempted.append(job.key)
            agents[-1].leave()
            agents.append(lab.add_agent(meddle=preempt))
        return compute()

    agents.append(lab.add_agent(meddle=preempt))
    # A lease longer than the test: only handing the job back can free it.
    summary = lab.train(lease_seconds=600)
    assert len(preempted) == 5
    assert summary["weights_sha256"] == calm["weights_sha256"]
    assert summary["jobs_reissued"] >= 5


def test_a_job_that_outlasts_the_lease_stays_with_its_agent(lab, calm):
    def slow(job, compute):
        if begins(2, job):
            first = lab.client.get_leader().beat
            wait_until(lambda: lab.client.get_leader().beat > first + 12)
        return compute()

    lab.add_agent(meddle=slow)
    summary = lab.train(lease_seconds=2)
    assert (summary["jobs_reissued"], summary["weights_sha256"]) == (0, calm["weights_sha256"])


def test_an_agent_that_hangs_with_a_live_heartbeat_loses_its_job(lab, calm, caplog):
    def hang(job, compute):
        threading.Event().wait()

    lab.add_agent("hung", meddle=hang)
    run = lab.start(job_timeout=1, lease_seconds=2)
    wait_until(lambda: "has made no progress" in caplog.text)
    lab.add_agent("sound")
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]
    assert lab.workers() == {"sound"}


def test_an_idle_agent_gets_a_copy_of_a_stragglers_job(lab, calm):
    held = []

    def straggle(job, compute):
        if at(2, job) and not held and len(job.params.node) > 1:
            held.append(job)
            wait_until(lambda: lab.losses()[-1][0] > job.params.version)
        return compute()

    lab.add_agents(2, meddle=straggle)
    summary = lab.train(lease_seconds=600)
    assert summary["weights_sha256"] == calm["weights_sha256"]
    assert summary["jobs_reissued"]


def test_spare_copies_that_fail_cost_no_try_while_the_first_attempt_lives(lab, calm):
    def fail(job, compute):
        failed.append(job.params.node)
        return Result(error="no such kernel")

    def outwait_three_failures(job, compute):
        if begins(3, job):
            for name in "abc":
                broken, count = lab.add_agent(name, meddle=fail), len(failed)
                wait_until(lambda count=count: failed[count:])
                wait_until(lambda: sum(j["status"] == "failed" for j in lab.jobs()) >= len(failed))
                broken.leave()
        return compute()

    failed = []
    lab.add_agent("slow", meddle=outwait_three_failures)
    assert lab.train()["weights_sha256"] == calm["weights_sha256"]
    assert max(Counter(itertools.chain(*failed)).values()) >= 3


@pytest.mark.parametrize("refusal", [ForbiddenError, MissingError])
def test_an_agent_that_is_refused_the_leader_rejoins_and_the_run_goes_on(
    lab, calm, monkeypatch, caplog, refusal
):
    get_leader, refusing = CouchDBClient.get_leader, []

    def refused(client):
        if refusing and "Done with the run" not in caplog.text:
            refusing.append("refused")
            raise refusal("not now")
        return get_leader(client)

    def lose_the_leader(job, compute):
        if at(2, job) and not refusing:
            refusing.append("now")
            wait_until(lambda: refusing.count("refused") > 2)
        return compute()

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(CouchDBClient, "get_leader", refused)
    lab.add_agent(meddle=lose_the_leader)
    assert lab.train(lease_seconds=2)["weights_sha256"] == calm["weights_sha256"]
    assert caplog.text.count("Joining the run") == 2


def test_a_job_that_only_a_hung_agent_could_do_is_taken_from_it_in_time(lab, calm):
    def hang_until_cancelled(job, compute):
        if begins(2, job):
            wait_until(lambda: lab.client.get_job(job.id).status == "cancelled")
        return compute()

    lab.add_agent(meddle=hang_until_cancelled)
    assert lab.train(job_timeout=1, lease_seconds=2)["weights_sha256"] == calm["weights_sha256"]


@pytest.mark.two_jobs
def test_an_agent_with_a_slow_download_is_late_once_and_the_user_hears_why(lab, caplog):
    def slowly(verb, blob):
        if verb == "get" and blob.recurring:
            time.sleep(3)

    caplog.set_level(logging.INFO)
    lab.add_agent("fast")
    run = lab.start(max_steps=10**5, steps_per_epoch=10**5, eval_fraction=0)
    wait_until(lambda: len(lab.losses()) > 3)
    lab.add_agent("slow", before_chunk=slowly)
    said = wait_until(lambda: re.search(r"slow\S+ idles .* link needs (\S+) s", caplog.text))
    assert float(said[1]) >= 3
    known = len(lab.losses())
    wait_until(lambda: len(lab.losses()) > known + 20)
    run.coordinator.stop()
    run.exception(60)
    assert CheckpointStore(lab.output).peek().state.jobs_reissued <= 2


def test_an_agents_clock_has_no_effect(lab, calm):
    class Wrong(Clock):
        def now(self):
            return time.monotonic() + 7 * 3600

        def date(self):
            return "1999-12-31T23:59:59+00:00"

    lab.add_agent(clock=Wrong())
    summary = lab.train()
    assert (summary["jobs_reissued"], summary["weights_sha256"]) == (0, calm["weights_sha256"])


def test_three_real_errors_save_the_run_and_stop_it_with_the_agents_text(lab):
    failures = []

    class Broken(Replica):
        def compute(self, rows, batch_size, seed, **options):
            if len(lab.losses()) == 2:
                failures.append(seed)
                raise RuntimeError("the fan fell off")
            return super().compute(rows, batch_size, seed, **options)

    lab.add_agent(build=Broken.build)
    with pytest.raises(JobFailedError, match=r"3 times.*RuntimeError: the fan fell off"):
        lab.train()
    assert max(map(failures.count, failures)) == 3
    assert CheckpointStore(lab.output).peek().state.step == 2


def test_an_agent_that_fails_what_others_complete_is_set_aside(lab, calm, caplog):
    tries = itertools.count()

    def fail(job, compute):
        next(tries)
        return Result(error="no such kernel")

    def wait_for_the_other(job, compute):
        wait_until(lambda: "broken" in caplog.text)
        return compute()

    caplog.set_level(logging.INFO)
    lab.add_agent("sound", meddle=wait_for_the_other)
    run = lab.start()
    wait_until(lambda: " joined " in caplog.text)
    lab.add_agent("broken", meddle=fail)
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]
    assert "is set aside: it keeps failing jobs" in caplog.text
    assert next(tries) < 10


def test_an_agent_of_another_protocol_is_refused_with_both_versions(lab):
    lab.pool.documents.put(lab.pool.name, {"_id": "leader", "protocol": PROTOCOL + 1})
    agent = lab.add_agent()
    error = wait_until(lambda: agent.halt.reason)
    assert isinstance(error, ProtocolError)
    assert f"protocol {PROTOCOL + 1}" in str(error)
    assert f"protocol {PROTOCOL}." in str(error)


def test_an_earlier_releases_coordinator_is_refused_by_name_while_it_lives(lab):
    names = dict.fromkeys(["holder", "run_id", "run_name", "machine", "database"], "old")
    old = Leader(id="leader", protocol=1, term=1, lease_seconds=9, tensor_store="couchdb", **names)
    agent, beats = lab.add_agent(), itertools.count()

    def beat():
        lab.client.overwrite(lab.pool.name, old.replace(beat=next(beats)))
        return agent.halt.reason

    assert f"protocol 1 and this installation speaks protocol {PROTOCOL}" in str(wait_until(beat))


def test_an_earlier_releases_agent_is_refused_by_name_and_gets_no_job(lab, calm, caplog):
    old = Heartbeat(id="old", protocol=1, name="old", machine="m", device="cpu", state="ready")
    run, beats = lab.start(), itertools.count()

    def beat():
        lab.client.overwrite(lab.pool.name, old.replace(beat=next(beats)))
        return f"old is set aside: it speaks protocol 1, and this run protocol {PROTOCOL}"

    wait_until(lambda: beat() in caplog.text)
    lab.add_agent()
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]
    assert "old" not in {job["offered_to"] for job in lab.jobs()}


def test_an_agent_that_cannot_fit_the_model_says_so_and_stays_out(lab, calm, caplog, monkeypatch):
    size = 100_000
    for name in ("devices.memory", "memory.free"):
        monkeypatch.setattr(f"cloud_agents.engine.{name}", lambda _: size)
    small = lab.add_agent("small")
    run = lab.start()
    wait_until(lambda: "stays out of this run" in caplog.text)
    heartbeat = lab.pool.documents.get(lab.pool.name, small.id)
    assert (heartbeat["state"], "has 0.0001 GB" in heartbeat["reason"]) == ("unfit", True)
    size = 10**9
    lab.add_agent("large")
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]


@pytest.mark.parametrize("unfit", ["launched", "visitor"])
def test_only_the_coordinators_own_unfit_agents_stop_a_run(lab, caplog, monkeypatch, unfit):
    def too_large(*_):
        raise MemoryError("the model needs 80 GB")

    def serve(connection, options):
        launcher = options.launcher if unfit == "launched" else None
        lab.add_agent(build=too_large, options={"launcher": launcher})

    on_ray = SimpleNamespace(serve=serve, close=lambda: None)
    monkeypatch.setattr("cloud_agents.launch.services.RayAgents", lambda *_: on_ray)
    run = lab.start(max_steps=1, agents=1)
    if unfit == "launched":
        assert "no agent can train this model: MemoryError" in str(run.exception(120))
    else:
        wait_until(lambda: "stays out of this run" in caplog.text)
        lab.add_agent()
        assert run.result(120)["steps"] == 1
