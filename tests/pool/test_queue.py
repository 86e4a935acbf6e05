"""Coordinators get a pool in the order in which they asked for it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import StoppedError
from cloud_agents.jobs import LEADER_ID, Leader
from cloud_agents.leadership.lease import Lease
from cloud_agents.pool.progress import QueueEntry
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system.clock import Clock, Halt
from tests.support.lab import wait_until


@pytest.fixture
def client(lab):
    return CouchDBClient(lab.pool, RetryPolicy())


@pytest.fixture
def ask(client):
    """Starts to wait for the pool. The future has the lease and its term."""

    def acquire(name, seconds):
        who = {"holder": name, "run_id": name, "run_name": name, "machine": "here"}
        claim = Leader(id=LEADER_ID, term=0, lease_seconds=seconds, tensor_store="mapped", **who)
        lease = Lease(client.pool, Clock())
        return lease, lease.acquire(claim, halt, lambda: 0, alone=False).term

    halt = Halt()
    with ThreadPoolExecutor(4) as threads:
        yield lambda name, seconds=600: threads.submit(acquire, name, seconds)
        halt.request(StoppedError())


def entry(client, id):
    return client.read(QueueEntry, client.pool.name, id)


def test_runs_take_turns_as_they_came_and_a_newcomer_goes_last(ask, client):
    lease, waiting = ask("first").result(60)[0], []
    for name in "zm":
        waiting.append(ask(name))
        wait_until(lambda name=name: entry(client, f"queued-{name}"))
    lease.release()
    waiting.append(ask("a"))
    for term, each in enumerate(waiting, 2):
        lease, its_term = each.result(60)
        assert its_term == term
        lease.release()


def test_neither_a_dead_run_nor_an_agents_document_holds_up_the_queue(ask, client):
    who = {"ticket": 1, "run_id": "dead", "run_name": "dead", "machine": "here"}
    client.add(client.pool.name, [QueueEntry(id=id, **who) for id in ("queued-dead", "ann.queued")])
    assert ask("next", seconds=3).result(120)[1] == 1
    assert [entry(client, id).queued for id in ("queued-dead", "ann.queued")] == ["done", "waiting"]
