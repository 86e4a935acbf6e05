"""A model in this process, for evaluations, replays and audits that have run out of agents."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from cloud_agents.engine.replica import Replica
from cloud_agents.engine.tree_sum import TreeSum
from cloud_agents.tensor_ops import Flat
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Output, Request


@dataclass
class LocalModel:
    """This computes each request as one agent would. In a replay, the model `is_changing`.

    Its `teacher` is built when a request first needs it.
    """

    replica: Replica
    tree: TreeSum
    weights: Flat
    initial_weights: Callable[[], Flat]
    teacher: Callable[[], Replica]
    is_changing: bool = True
    _loaded: Flat | None = None

    def run(self, *requests: Request) -> list[Output]:
        return list(map(self.compute, requests))

    def compute(self, request: Request) -> Output:
        """Return the request's output. Its gradient lasts only until the next request."""
        if (wanted := KINDS[request.job_type].weights) == "teacher":
            return self.tree.compute(self._teacher, request, request.root, lambda: None)
        weights = self.initial_weights() if wanted == "initial" else self.weights
        if self.is_changing or weights is not self._loaded:
            self.replica.weights.values.copy_(weights.values)
            self._loaded = weights

        return self.tree.compute(self.replica, request, request.root, lambda: None)

    @cached_property
    def _teacher(self) -> Replica:
        return self.teacher()
