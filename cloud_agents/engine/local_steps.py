"""A job of several optimizer steps. The optimizer starts afresh, so the job stays pure."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from operator import add
from typing import TYPE_CHECKING

from torch import Tensor

from cloud_agents.engine.muon import Muon
from cloud_agents.engine.network import Network
from cloud_agents.engine.optimizer import Optimizer
from cloud_agents.engine.schedule import Schedule
from cloud_agents.jobs import Inner, Outcome
from cloud_agents.tensor_ops import TensorOps
from cloud_agents.work.request import Request

if TYPE_CHECKING:
    from cloud_agents.engine.replica import Replica


def run_local_steps(
    replica: "Replica", request: Request, inner: Inner, progress: Callable[[], None]
) -> Outcome:
    """Take the request's optimizer steps, and then put the weights back as they were.

    The job's gradient is how far they fell, times its rows' divisor.
    """
    parameters = replica.strategy.parameters
    weights, gradients = parameters.weights, parameters.gradients
    owned = {name: gradient for name, gradient in gradients.items() if name in parameters.owned}
    start = {name: tensor.clone() for name, tensor in weights.items()}
    optimizer = _InnerOptimizer(weights, replica.network, inner)
    outcomes, norms = [], []
    try:
        for step, rows in request.rows_by_step().items():
            seed = request.seed + step - request.step
            outcome = replica.compute(rows, request.batch_size, seed, train=True, progress=progress)
            outcomes.append(outcome)
            for gradient in gradients.values():
                gradient.div_(replica.loss.divisor(rows))
            norms.append(norm := math.sqrt(replica.strategy.total(TensorOps.norm(owned) ** 2)))
            TensorOps.gradient_clipping(gradients, inner.max_grad_norm, norm=norm, in_place=True)
            optimizer.step(gradients, step)
        divisor = replica.loss.divisor(request.rows)
        for name, gradient in gradients.items():
            gradient.copy_(start[name]).sub_(weights[name]).mul_(divisor)
    finally:
        for name, tensor in weights.items():
            tensor.copy_(start[name])
    losses = [outcome.loss for outcome in outcomes]
    return reduce(add, outcomes).replace(step_losses=losses, step_norms=norms)


class _InnerOptimizer:
    """This optimizer takes a job's local steps. Muon, if chosen, has only the hidden matrices."""

    def __init__(self, weights: Mapping[str, Tensor], network: Network, inner: Inner) -> None:
        hidden = network.hidden_matrices() if inner.optimizer == "muon" else ()
        self._weights, self._inner, self._age = weights, inner, 0
        self._schedule = Schedule(**inner.schedule)
        self._muon = Muon({name: t for name, t in weights.items() if name in hidden}, inner.beta1)
        self._rest = Optimizer(
            {name: t for name, t in weights.items() if name not in hidden},
            decay=inner.weight_decay,
            betas=None if inner.optimizer == "sgd" else (inner.beta1, inner.beta2),
            epsilon=inner.epsilon,
        )

    def step(self, gradients: Mapping[str, Tensor], step: int) -> None:
        self._age += 1
        warmth = min(1.0, self._age / max(1, self._inner.warmup_steps))
        rate = self._schedule.rate_at(step) * self._inner.rate_factor * warmth
        self._muon.step(self._weights, gradients, rate, self._inner.weight_decay)
        self._rest.step(gradients, rate)
