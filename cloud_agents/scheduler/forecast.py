"""When each open attempt will end, and so when each agent is free. Times count from now."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cloud_agents.scheduler.future import Attempt, Future
from cloud_agents.scheduler.roster import Member
from cloud_agents.scheduler.shares import Lane
from cloud_agents.work.tree import contains, halves

UNTIMED_PACE = 1.0  # So slow that, while no agent is timed, each gets a share.
JOB_SECONDS, SECONDS_PER_WEIGHT = 0.01, 2e-9  # What a further job costs, and adding its gradient.
LATENESS = 2  # A job that is late by some time is expected to need so many times as much again.


class Part(NamedTuple):
    """A part is a node with the time at which it will be done, and the attempt that does it."""

    node: range
    end: float
    attempt: Attempt | None = None


class Forecast:
    """A forecast begins with the open attempts, and more can be booked after them."""

    def __init__(self, members: Sequence[Member], attempts: Iterable[Attempt], now: float) -> None:
        self.members = {member.id: member for member in members}
        self.queues: dict[str, list[Future]] = defaultdict(list)
        self._computed = {member.id: member.computed_at - now for member in members}
        self._sent = {member.id: member.answered_at - now for member in members}
        self._best_paces: dict[str, float] = {}
        self._parts: dict[Future, list[Part]] = defaultdict(list)
        for attempt in attempts:
            future, node = attempt.future, attempt.node
            if member := self.members.get(attempt.agent or ""):
                end = self.book(member, future, node, attempt.ready_at - now)
                self._parts[future].append(Part(node, end, attempt))
            elif attempt.agent:  # It has claimed a job, and is not yet known.
                self._parts[future].append(Part(node, 0.0, attempt))

    def lane(self, member: Member, future: Future) -> Lane:
        """Return the agent's time for more of this request. A newcomer passes for the fastest."""
        kind, id = future.request.job_type, member.id
        if kind not in self._best_paces:
            paces = (each.speed.pace(kind) for each in self.members.values())
            self._best_paces[kind] = min(filter(None, paces), default=UNTIMED_PACE)
        weights = future.params.weights.length if future.has_gradient else 0
        return Lane(
            id,
            computes_from=max(self._computed[id], member.delay(future.params)),
            sends_from=self._sent[id],
            pace=member.speed.pace(kind) or self._best_paces[kind],
            overhead=JOB_SECONDS + SECONDS_PER_WEIGHT * weights,
            send=member.speed.send.value if future.has_gradient else 0.0,
        )

    def book(
        self, member: Member, future: Future, node: range, ready: float | None = None
    ) -> float:
        """Put a job at the end of the agent's queue, and return when it will be done."""
        lane, id = self.lane(member, future), member.id
        begins = lane.computes_from if ready is None else max(self._computed[id], ready)
        computed = begins + lane.span(future.cost(node), jobs=0)
        sent = max(self._sent[id], computed) + lane.send
        late = (1 + LATENESS) * max(0.0, -sent)
        self._computed[id], self._sent[id] = computed + late, sent + late
        self.queues[id].append(future)
        return self._sent[id]

    def parts(self, future: Future) -> list[Part]:
        return cover(future, self._parts[future])


def cover(future: Future, under_way: Sequence[Part] = ()) -> list[Part]:
    """Return the parts that cover its node soonest. One that nobody is at never ends."""
    done = [Part(node, -math.inf) for node in future.completed]
    return _cover(future.node, [*done, *under_way])


def _cover(node: range, known: list[Part]) -> list[Part]:
    exact = [part for part in known if part.node == node]
    whole = min(exact, key=lambda part: part.end, default=Part(node, math.inf))
    if not (inside := [part for part in known if part.node != node and contains(node, part.node)]):
        return [whole]
    parts = [part for half in halves(node) for part in _cover(half, inside)]
    return [whole] if exact and whole.end <= max(part.end for part in parts) else parts
