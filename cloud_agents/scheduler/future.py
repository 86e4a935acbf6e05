"""A request in the scheduler's hands, and the attempts at its nodes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cloud_agents.jobs import Job, Params
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Request
from cloud_agents.work.rows import counted_tokens
from cloud_agents.work.tree import contains


@dataclass(eq=False)
class Future:
    """A future stands for the jobs that will cover `node`. Only the scheduler's thread changes it.

    A group of devices takes only `group_nodes`. Agents in `barred` have had their say on the node,
    which an audit then repeats whole. The futures of one request share its counters and sets.
    """

    request: Request
    params: Params
    node: range
    group_nodes: Sequence[range]
    wait: Callable[["Future"], None]
    barred: frozenset[str] = frozenset()
    completed: dict[range, Job] = field(default_factory=dict)
    jobs: dict[range, Job] | None = None
    issued: Counter[range] = field(default_factory=Counter)
    offered_leaves: set[int] = field(default_factory=set)
    errors: Counter[int] = field(default_factory=Counter)
    failed_by: set[str] = field(default_factory=set)
    failed_at: float = 0.0
    deaths: int = 0
    timeouts: int = 0

    def done(self) -> bool:
        return self.jobs is not None

    def result(self) -> dict[range, Job]:
        """Wait for the completed jobs, still unchecked. An audit that nobody can do has none."""
        while self.jobs is None:
            self.wait(self)
        return self.jobs

    @property
    def has_gradient(self) -> bool:
        return KINDS[self.request.job_type].has_gradient

    def cost(self, node: range) -> float:
        return sum(self._costs[node.start : node.stop])

    def tokens(self, node: range) -> int:
        return counted_tokens(self.request.merged(node).rows)

    def suits_a_group(self, node: range) -> bool:
        """Say whether it is of their depth. They also take what other agents have left of one."""
        return any(contains(each, node) for each in self.group_nodes)

    def next_job(self, node: range, agent: str | None, sequence: int) -> Job:
        self.issued[node] += 1
        key, attempt = self.request.key(node), self.issued[node]
        part = {"first_leaf": node.start, "leaves": len(node), "tokens": self.tokens(node)}
        return Job(
            id=f"{key}-attempt-{attempt}",
            job_type=self.request.job_type,
            key=key,
            attempt=attempt,
            sequence=sequence,
            offered_to=agent or "nobody",  # Any agent could claim None, though it is replaced.
            params=self.params.replace(**part),
        )

    @cached_property
    def _costs(self) -> list[float]:
        request = self.request
        cost = KINDS[request.job_type].cost
        return [cost(request._replace(leaves=[leaf])) for leaf in request.leaves]


@dataclass(eq=False)
class Attempt:
    """An attempt is an open job document. It has no agent if none was there when it was written.

    `ready_at` is when its agent should have all that it needs.
    """

    id: str
    future: Future
    node: range
    agent: str | None
    offered_at: float
    ready_at: float
    found_idle: bool = False
    is_copy: bool = False
    running: bool = False
