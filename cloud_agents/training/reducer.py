"""From the agents' checked results to a round's mean gradient."""

import math
from typing import NamedTuple

from cloud_agents.engine.batch import TokenRow
from cloud_agents.engine.loss import Loss
from cloud_agents.errors import JobFailedError
from cloud_agents.jobs import Layout, Outcome, Seconds
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.plan import JobSpec, Skipped
from cloud_agents.training.results import Gradient


class Counted(NamedTuple):
    """What is kept of a result once it is in the sum."""

    spec: JobSpec
    agent: str
    outcome: Outcome
    seconds: Seconds


class Mean(NamedTuple):
    """A round's mean gradient, with its norm and the results and rows that it is made of."""

    steps: range
    gradient: Flat
    norm: float
    results: list[Counted]
    rows: list[TokenRow]


class Reducer:
    """Adds results one at a time, so that its memory does not grow with their number."""

    def __init__(self, layout: Layout, loss: Loss) -> None:
        self._sum, self._loss = Flat(layout), loss
        self._counted: list[Counted] = []
        self._rows: list[TokenRow] = []

    def add(self, result: Gradient | Skipped) -> None:
        if isinstance(result, Skipped):
            self._rows += result.rows
            return
        result.values.decode_into(self._sum, add=bool(self._counted))
        result.values.buffer.release()
        self._counted.append(Counted(result.spec, result.agent, result.outcome, result.seconds))
        self._rows += result.spec.task.rows

    def mean_gradient(self, steps: range) -> Mean:
        """Divide the sum by its rows' divisor. The next `add` begins a new sum."""
        results, rows, self._counted, self._rows = self._counted, self._rows, [], []
        (self._sum.values if results else self._sum.values.zero_()).div_(self._loss.divisor(rows))
        if not math.isfinite(norm := TensorOps.norm(self._sum.named)):
            raise JobFailedError(f"training diverged at step {steps[-1]}: lower learning_rate")
        return Mean(steps, self._sum, norm, results, rows)
