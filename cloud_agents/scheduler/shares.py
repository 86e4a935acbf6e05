"""Sharing the nodes of a tree among agents, so that the last of them ends soonest."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cloud_agents.work.tree import halves

PRECISION = 0.005


class Lane(NamedTuple):
    """A lane is one agent's time: when it can compute, when it can send, and how fast it does.

    Every job costs `overhead` beside its tokens, and one `send`. `takes` says which nodes it may.
    """

    agent: str
    computes_from: float
    sends_from: float
    pace: float
    overhead: float
    send: float
    takes: Callable[[range], bool] = lambda node: True

    def span(self, cost: float, later: float = 0.0, jobs: int = 1) -> float:
        """Return the seconds for a job and those after it, which alone would take `later`.

        Each upload hides behind the next job's compute, as far as that lasts.
        """
        return self.pace * cost + self.overhead + max(later, jobs * self.send)

    def end(self, span: float, jobs: int = 1) -> float:
        return max(self.computes_from + span, self.sends_from + jobs * self.send)


class Shares(NamedTuple):
    """These are each agent's nodes in their order, and the time at which all are done."""

    nodes: dict[str, list[range]]
    end: float


def share(
    nodes: Sequence[range], cost: Callable[[range], float], lanes: Sequence[Lane], *, split: bool
) -> Shares:
    """Search for the earliest deadline by which these lanes can do the nodes."""
    whole = sum(map(cost, nodes))
    lanes = sorted(lanes, key=lambda lane: lane.end(lane.span(whole)))
    largest = max(cost(range(leaf, leaf + 1)) for node in nodes for leaf in node)
    too_early = min(lane.end(lane.span(largest)) for lane in lanes)
    best = _assign_by_deadline(math.inf, nodes, cost, lanes, split)
    assert best  # Without a deadline, any lane could do it all.
    while best.end - too_early > PRECISION * best.end:
        deadline = (too_early + best.end) / 2
        if found := _assign_by_deadline(deadline, nodes, cost, lanes, split):
            best = found
        else:
            too_early = deadline
    return best


def _assign_by_deadline(
    deadline: float,
    nodes: Sequence[range],
    cost: Callable[[range], float],
    lanes: Sequence[Lane],
    split: bool,
) -> Shares | None:
    """Give each node, the largest first, to the first lane with time for it, or else split it.

    A lane does its nodes in the opposite order, since only the last upload cannot be hidden.
    """
    shares: dict[str, list[range]] = {}
    spans: dict[str, float] = {}
    waiting, end = sorted((-cost(node), -node.start, node) for node in nodes), 0.0
    while waiting:
        minus_cost, _, node = heapq.heappop(waiting)
        for lane in lanes:
            later = shares.get(lane.agent, [])
            span = lane.span(-minus_cost, spans.get(lane.agent, 0.0), jobs := len(later) + 1)
            if lane.end(span, jobs) <= deadline and lane.takes(node):
                shares[lane.agent], spans[lane.agent] = [node, *later], span
                end = max(end, lane.end(span, jobs))
                break
        else:
            if len(node) == 1 or not split:
                return None
            for half in halves(node):
                heapq.heappush(waiting, (-cost(half), -half.start, half))
    return Shares(shares, end)
