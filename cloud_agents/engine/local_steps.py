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
    optimizers, schedule = _optimizers(weights, replica.network, inner), Schedule(**inner.schedule)
    outcomes, norms = [], []
    try:
        for age, (step, rows) in enumerate(request.rows_by_step().items(), 1):
            seed = request.seed + step - request.step
            outcome = replica.compute(rows, request.batch_size, seed, train=True, progress=progress)
            outcomes.append(outcome)
            for gradient in gradients.values():
                gradient.div_(replica.loss.divisor(rows))
            norms.append(norm := math.sqrt(replica.strategy.total(TensorOps.norm(owned) ** 2)))
            TensorOps.gradient_clipping(gradients, inner.max_grad_norm, norm=norm, in_place=True)
            warmth = min(1.0, age / max(1, inner.warmup_steps))
            for optimizer in optimizers:
                optimizer.step(gradients, schedule.rate_at(step) * inner.rate_factor * warmth)
        divisor = replica.loss.divisor(request.rows)
        for name, gradient in gradients.items():
            gradient.copy_(start[name]).sub_(weights[name]).mul_(divisor)
    finally:
        for name, tensor in weights.items():
            tensor.copy_(start[name])
    losses = [outcome.loss for outcome in outcomes]
    return reduce(add, outcomes).replace(step_losses=losses, step_norms=norms)


def _optimizers(
    weights: Mapping[str, Tensor], network: Network, inner: Inner
) -> tuple[Muon, Optimizer]:
    """Share the weights between two optimizers. Muon, if chosen, has only the hidden matrices."""
    hidden = network.hidden_matrices() if inner.optimizer == "muon" else ()
    matrices = {name: tensor for name, tensor in weights.items() if name in hidden}
    rest = {name: tensor for name, tensor in weights.items() if name not in hidden}
    betas = None if inner.optimizer == "sgd" else (inner.beta1, inner.beta2)
    muon = Muon(matrices, inner.beta1, inner.weight_decay)
    return muon, Optimizer(rest, decay=inner.weight_decay, betas=betas, epsilon=inner.epsilon)
