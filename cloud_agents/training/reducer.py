"""From the outputs of a round's requests to its mean gradient."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cloud_agents.engine.loss import Loss
from cloud_agents.engine.tree_sum import buckets_of
from cloud_agents.errors import JobFailedError
from cloud_agents.jobs import Outcome
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.plan import Round
from cloud_agents.work.request import Gradient, Output


class Mean(NamedTuple):
    """This is a round's mean gradient, with its norm and the outcome of each request."""

    round: Round
    gradient: Flat
    norm: float
    outcomes: list[Outcome]


def mean_gradient(round: Round, outputs: Iterable[Output], loss: Loss, into: Flat) -> Mean:
    """Add the outputs one at a time, so that memory does not grow with their number."""
    outcomes = []

    def gradients() -> Iterator[Gradient]:
        for output in outputs:
            assert output.gradient
            outcomes.append(output.outcome)
            yield output.gradient

    if round.requests:
        TensorOps.average_gradients(gradients(), loss.divisor(round.rows), buckets_of(into))
    else:
        into.values.zero_()
    if not math.isfinite(norm := TensorOps.norm(into.named)):
        raise JobFailedError(f"training diverged at step {round.steps[-1]}: lower learning_rate")
    return Mean(round, into, norm, outcomes)
