"""Who is offered what, on a clock that the test moves."""

import itertools
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from cloud_agents.jobs import Manifest, Params, Result, Seconds
from cloud_agents.scheduler.attempts import Attempts
from cloud_agents.scheduler.dispatch import Dispatch
from cloud_agents.scheduler.forecast import cover
from cloud_agents.scheduler.future import Future
from cloud_agents.scheduler.roster import Roster
from cloud_agents.scheduler.shares import Lane, share
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf
from cloud_agents.work.tree import level_of
from tests.support.samples import examples

WEIGHTS = Manifest(area="a", name="w", dtype="float32", length=1, hash=None)


def lane(name, seconds, transfer=0.0):
    return Lane(name, transfer, 0.0, seconds, overhead=0.001, send=transfer)


def sizes(leaves, *lanes):
    shares = share([range(leaves)], len, lanes, split=True)
    covered = [leaf for nodes in shares.nodes.values() for node in nodes for leaf in node]
    assert sorted(covered) == list(range(leaves))
    return {agent: list(map(len, nodes)) for agent, nodes in shares.nodes.items()}


def test_shares_follow_the_speeds_in_few_jobs_of_which_the_largest_goes_last():
    assert sizes(8, lane("fast", 1), lane("slow", 3)) == {"fast": [2, 4], "slow": [2]}
    assert sizes(7, lane("alone", 1)) == {"alone": [7]}


def test_a_thin_link_gets_what_fits_between_its_transfers():
    assert sizes(16, lane("near", 0.5), lane("far", 0.5, 1)) == {"near": [2, 8], "far": [2, 4]}


@pytest.mark.parametrize("other", [lane("other", 30), lane("other", 1, transfer=20)])
def test_an_agent_that_would_delay_the_step_gets_nothing(other):
    assert sizes(16, other, lane("fast", 1)) == {"fast": [16]}


def test_no_division_of_the_leaves_would_end_sooner():
    chance = random.Random(0)
    for _ in range(50):
        leaves, paces = chance.randint(1, 20), [chance.uniform(1, 8) for _ in range(3)]
        counts = (c for c in itertools.product(range(leaves + 1), repeat=3) if sum(c) == leaves)
        best = min(max(n * pace for n, pace in zip(c, paces, strict=True)) for c in counts)
        lanes = [lane(str(pace), pace) for pace in paces]
        assert share([range(leaves)], len, lanes, split=True).end < 1.01 * best


class Pool:
    """Agents that need so many seconds for a leaf, under the real dispatch."""

    def __init__(self, **seconds):
        self.now, self.seconds, self.jobs, self.ends = 0.0, seconds, {}, {}
        self.busy_until = {}
        self.roster, self.steps = Roster("jobs", 15, Mock()), itertools.count(1)
        client = SimpleNamespace(create_job=self._create, cancel_job=self._cancel)
        self.attempts = Attempts(client, self.roster, 1e9, Mock())

    def step(self, leaves, job_type="gradient_computation", groups=()):
        """Return the step's seconds, and the nodes that counted with their agents."""
        for name in self.seconds:
            member = self.roster.member(name, self.now)
            member.ready, member.heartbeat = True, SimpleNamespace(is_group=name in groups)
        parts = [Leaf(examples([100]))] * leaves
        request, began = Request(job_type, parts, 1, next(self.steps)), self.now
        params, root = Params(version=0, weights=WEIGHTS), request.root
        future = Future(request, params, root, level_of(root, 2), None)
        while any(part.end > 0 for part in cover(future)):
            dispatch = Dispatch(self.roster, self.attempts.live(), self.now, eager=False)
            self.attempts.write(list(dispatch.offers([future])), self.now)
            self._pass_time(future)
        future.jobs = {part.node: future.completed[part.node] for part in cover(future)}
        self.attempts.withdraw(future, self.now)
        return self.now - began, {node: job.agent for node, job in future.jobs.items()}

    def _pass_time(self, future):
        firsts = {job.offered_to: job for job in reversed(self.jobs.values())}
        for name, job in firsts.items():
            seconds = job.params.leaves * self.seconds[name]
            begins = max(self.now, self.busy_until.get(name, 0))
            self.ends.setdefault(job.id, (begins + seconds, seconds))
        job = min(firsts.values(), key=lambda job: self.ends[job.id])
        end, seconds = self.ends[job.id]
        self.now = min(end, self.now + 0.25)
        if self.now == end:
            result = Result(seconds=Seconds(compute=seconds))
            job = self.jobs.pop(job.id).replace(
                agent=job.offered_to, status="completed", result=result
            )
            if self.attempts.update(job, self.now)[0].future is future:
                future.completed[job.params.node] = job

    def _create(self, *jobs):
        self.jobs |= {job.id: job for job in jobs}

    def _cancel(self, id):
        """An agent stops only at the end of the leaf that it is at."""
        name = self.jobs.pop(id).offered_to
        if id in self.ends:
            self.busy_until[name] = self.now + (self.ends[id][0] - self.now) % self.seconds[name]


@pytest.mark.parametrize("leaves", [2, 8, 32])
def test_timing_a_far_slower_newcomer_costs_less_than_half_a_step(leaves):
    pool = Pool(fast=3 / leaves)
    pool.step(leaves)
    pool.seconds["slow"] = 90 / leaves
    assert sum(pool.step(leaves)[0] for _ in range(100)) < 3 * 100.5


def test_an_agent_that_is_left_out_works_only_if_no_other_is_there():
    pool = Pool(first=1, second=1)
    pool.roster.left_out = {"second": 1}
    assert {agent for _ in range(3) for agent in pool.step(8)[1].values()} == {"first"}
    pool.roster.set_aside("first", "it is broken")
    assert set(pool.step(8)[1].values()) == {"second"}


def test_an_equal_newcomer_takes_half_of_its_first_step():
    pool = Pool(first=1)
    pool.step(16)
    pool.seconds["second"] = 1
    assert pool.step(16)[0] == 8


def test_the_shares_follow_an_agent_that_slows_down_and_then_recovers():
    pool = Pool(fast=0.1, slow=0.3)
    assert [pool.step(32)[0] for _ in range(3)][-1] == pytest.approx(2.4)
    pool.seconds["fast"] = 0.4
    assert [pool.step(32)[0] for _ in range(3)][-1] == pytest.approx(5.6)
    pool.seconds["fast"] = 0.1
    assert [pool.step(32)[0] for _ in range(3)][-1] == pytest.approx(2.4)


def test_an_agent_that_was_left_out_is_timed_again_and_comes_back():
    pool = Pool(first=1, second=10)
    assert [set(pool.step(4)[1].values()) for _ in range(5)][-1] == {"first"}
    pool.seconds["second"] = 1
    assert [pool.step(4)[0] for _ in range(40)][-1] == 2


def test_a_needless_copy_slows_one_step_and_not_all_that_follow():
    pool = Pool(first=7.4, second=7.5)  # A first pass is slow.
    pool.step(2)
    pool.seconds |= {"first": 2.5, "second": 2.7}
    assert [pool.step(2)[0] for _ in range(8)][3:] == pytest.approx([2.7] * 5)


def test_a_late_job_is_done_again_as_its_halves():
    pool = Pool(ann=1, bob=1, cyd=1)
    assert [pool.step(12)[0] for _ in range(2)][-1] == 4
    pool.seconds["cyd"] = 1000
    seconds, agents = pool.step(12)
    assert (sorted(map(len, agents)), set(agents.values())) == ([2, 2, 4, 4], {"ann", "bob"})
    assert seconds < 8


def test_agents_are_compared_only_at_the_same_kind_of_work():
    pool = Pool(ann=1, bob=1)
    pool.step(2)
    pool.seconds["ann"] = 9
    for _ in range(6):
        pool.step(2, "evaluation")
    pool.seconds["ann"] = 1
    assert [pool.step(2)[0] for _ in range(6)][-1] == 1


def test_groups_of_devices_get_only_nodes_of_one_depth():
    pool = Pool(one=1, two=3)
    for _ in range(4):
        assert set(pool.step(7, groups=("one", "two"))[1]) == {range(4), range(4, 7)}
