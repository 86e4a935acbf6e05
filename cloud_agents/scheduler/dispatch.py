"""Which agent is offered which node. This decides only how soon results come, never their bits."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cloud_agents.scheduler.forecast import Forecast, Part
from cloud_agents.scheduler.future import Attempt, Future
from cloud_agents.scheduler.roster import Member, Roster
from cloud_agents.scheduler.shares import Lane, Shares, share

DEPTH = 2  # An agent has jobs of one request to do, and of one to go on with.
WORTH_A_COPY = 0.3  # Seconds that a copy must save.
AWAIT_LOADING = 60  # Seconds that a failed job waits for another agent to load the model.
SLOW = 1.5  # An agent without work is timed again if it seems so many times slower than the best.
MAX_REST = 32  # Between two timings it rests for up to so many of its own job times.


class Offer(NamedTuple):
    """An offer is a job to be written. It may be a copy of a late one, or replace a waiting one."""

    future: Future
    node: range
    agent: str | None
    is_copy: bool = False
    is_timing: bool = False
    replaces: Attempt | None = None


class Dispatch:
    """A dispatch is one round of decisions. An `eager` one lets no agent wait for a faster one."""

    def __init__(
        self, roster: Roster, attempts: Sequence[Attempt], now: float, *, eager: bool
    ) -> None:
        self._roster, self._attempts, self._now, self._eager = roster, attempts, now, eager
        self._members = roster.available()
        self.forecast = Forecast(self._members, attempts, now)

    def offers(self, futures: Sequence[Future]) -> Iterator[Offer]:
        latest = []
        for future in futures:
            parts = self.forecast.parts(future)
            if missing := [part.node for part in parts if part.end == math.inf]:
                yield from self._place(future, missing)
            else:
                latest.append(max(parts, key=lambda part: part.end))
        for part in latest:
            if part.attempt and part.end > WORTH_A_COPY:
                yield from self._backup_offers(part, part.attempt)
        yield from self._timings(futures[-1])

    def _place(self, future: Future, missing: list[range]) -> Iterator[Offer]:
        """Share the nodes among whoever ends them soonest, even if that means waiting for them."""
        if not (members := self._candidates(future)):
            if not future.issued:  # So that the jobs can be seen while the run waits for agents.
                yield from (Offer(future, node, None) for node in future.group_nodes)
            return
        if self._eager:
            least = min(len(self.forecast.queues[member.id]) for member in members)
            members = [each for each in members if len(self.forecast.queues[each.id]) == least]
        for agent, nodes in _shares(future, missing, members, self.forecast).nodes.items():
            member, queue = self.forecast.members[agent], self.forecast.queues[agent]
            if member.speed.pace(future.request.job_type):
                offered = nodes if len({*queue, future}) <= DEPTH else []
            else:  # The rest of a newcomer's share is kept for it until it is timed, or late.
                offered = [] if queue else [_least_job(future, nodes[0], member)]
            yield from (Offer(future, node, agent) for node in offered)
            for node in nodes:
                self.forecast.book(member, future, node)

    def _candidates(self, future: Future) -> list[Member]:
        allowed = [member for member in self._members if member.id not in future.barred]
        if not future.failed_by:
            return [each for each in allowed if each.id not in self._roster.left_out] or allowed
        # One broken agent must not use up the job's errors while another could try.
        fresh = [member for member in allowed if member.id not in future.failed_by]
        awaited = self._now - future.failed_at < AWAIT_LOADING and self._roster.in_state("loading")
        if fresh or awaited:
            return [member for member in fresh if member.speed.paces] or fresh
        return allowed

    def _backup_offers(self, part: Part, attempt: Attempt) -> Iterator[Offer]:
        """Have idle agents do a request's last job, or some of it, if they would end it sooner."""
        future, owner = attempt.future, self.forecast.members.get(attempt.agent or "")
        helpers = [
            member
            for member in self._idle(future)
            if len(part.node) == 1 or member.speed.pace(future.request.job_type)
        ]
        if not (helpers and owner):
            return
        waits = attempt is not next(each for each in self._attempts if each.agent == owner.id)
        others = [each for each in self._attempts if each is not attempt]
        forecast = Forecast([*helpers, owner], others, self._now) if waits else self.forecast
        shares = _shares(future, [part.node], [*helpers, owner] if waits else helpers, forecast)
        if shares.end + WORTH_A_COPY < part.end and shares.nodes.keys() != {owner.id}:
            for agent, nodes in shares.nodes.items():
                for node in nodes:
                    self.forecast.book(self.forecast.members[agent], future, node)
                    yield Offer(future, node, agent, not waits, replaces=attempt if waits else None)

    def _timings(self, future: Future) -> Iterator[Offer]:
        """Give a copy that nobody waits for to each idle agent that is untimed or seems slow."""
        if future.barred or not (idle := self._idle(future)):
            return
        leaf, lane = future.cost(future.node[:1]), self.forecast.lane
        seconds = {each: each.delay(None) + lane(each, future).span(leaf) for each in self._members}
        slow = SLOW * min(seconds.values())
        for member in idle:
            rest = min(MAX_REST, 2**member.timings) * seconds[member]
            is_due = self._now - member.answered_at > rest and seconds[member] > slow
            if is_due or not member.speed.pace(future.request.job_type):
                node = _least_job(future, future.node, member)
                yield Offer(future, node, member.id, is_timing=True)

    def _idle(self, future: Future) -> list[Member]:
        idle = [member for member in self._members if not self.forecast.queues[member.id]]
        unwanted = future.barred | future.failed_by | set(self._roster.left_out)
        return [member for member in idle if member.id not in unwanted]


def _shares(
    future: Future, nodes: list[range], members: list[Member], forecast: Forecast
) -> Shares:
    def suits_a_group(node: range) -> bool:
        return node in future.group_nodes or (node in nodes and future.suits_a_group(node))

    def lane(member: Member) -> Lane:
        own = forecast.lane(member, future)
        return own._replace(takes=suits_a_group) if member.is_group and not future.barred else own

    return share(nodes, future.cost, list(map(lane, members)), split=not future.barred)


def _least_job(future: Future, node: range, member: Member) -> range:
    """Return the node's first leaf, or as little more as this agent can take."""
    if future.barred or (member.is_group and future.suits_a_group(node)):
        return node
    return next(n for n in future.group_nodes if node.start in n) if member.is_group else node[:1]
