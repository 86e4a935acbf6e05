"""A request for work, and its output. A job is one attempt at one node of a request."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol, Self

from cloud_agents.jobs import Inner, JobType, Outcome, Sampling, TopK
from cloud_agents.work.rows import Leaf, TokenRow


class Request(NamedTuple):
    """A request asks for the sum over its leaves. `batch_size` is the most examples in one pass.

    Its leaves are numbered from `first`. With an `inner` optimizer, each row has its `step`.
    """

    job_type: JobType
    leaves: Sequence[Leaf]
    batch_size: int
    step: int = 0
    name: str = "job"
    first: int = 0
    inner: Inner | None = None
    sampling: Sampling | None = None
    top: TopK | None = None

    @property
    def root(self) -> range:
        return range(len(self.leaves))

    @property
    def rows(self) -> list[TokenRow]:
        return [row for leaf in self.leaves for row in leaf.rows]

    @property
    def seed(self) -> int:
        return self.leaves[0].seed

    def rows_by_step(self) -> dict[int, list[TokenRow]]:
        """Return the rows of each local step. A short batch may leave a job none for its step."""
        steps = groupby(self.rows if self.inner else (), lambda row: int(row.arrays["step"][0]))
        return {step: list(rows) for step, rows in steps}

    def merged(self, node: range) -> Self:
        """Return a request whose one leaf has all the rows of this node."""
        part = self._replace(leaves=self.leaves[node.start : node.stop])
        return part._replace(leaves=[Leaf(part.rows, part.seed)])

    def key(self, node: range) -> str:
        """Return the name that all attempts at this node share."""
        key = f"step-{self.step:07}-{self.name}-{self.first + node[0]:04}"
        return key if len(node) == 1 else f"{key}-to-{self.first + node[-1]:04}"


class Gradient(Protocol):
    """A gradient gives its tensors by name, one at a time. It may do so only once."""

    def items(self) -> Iterable[tuple[Any, Any]]: ...


class Output(NamedTuple):
    """This is what a node comes to: its summed losses, and its rows or its summed gradient."""

    outcome: Outcome
    rows: Sequence[TokenRow] = ()
    gradient: Gradient | None = None
