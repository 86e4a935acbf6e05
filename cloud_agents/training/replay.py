"""Doing a run's steps again in this process, to see whether they lead to the same weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.jobs import Profile
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.inputs import Inputs
from cloud_agents.training.plan import Share
from cloud_agents.training.records import restore
from cloud_agents.training.trainer import clipped_mean


class Replay(NamedTuple):
    """`distance` is from the recorded weights, as a share of how far the steps moved them."""

    recorded_sha256: str
    replayed_sha256: str
    distance: float
    profile: Profile


def replay(
    inputs: Inputs,
    start: Checkpoint | None,
    end: Checkpoint,
    device: torch.device,
    on_step: Callable[[int], None],
) -> Replay:
    config, recorded = inputs.config, end.state.profile
    replica = inputs.replica(device, (recorded and recorded.threads) or 1)
    masters = restore(inputs, start)
    target = Flat(masters.weights.layout)
    target.fill(end.weights)
    moved = float(torch.dist(masters.weights.values, target.values))

    def gradient(share: Share) -> dict[str, torch.Tensor]:
        replica.compute(share.rows, config.batch_size, share.seed, train=True)
        return {name: tensor.cpu() for name, tensor in replica.gradients.named.items()}

    for step in range(start.state.step + 1 if start else 1, end.state.step + 1):
        replica.weights.values.copy_(masters.weights.values)
        shares = inputs.plan.jobs_for(step)
        gradients, _ = clipped_mean(map(gradient, shares), shares, config.max_grad_norm)
        masters.apply(gradients, end.course.schedule.rate_at(step))
        on_step(step)

    missed = float(torch.dist(masters.weights.values, target.values))
    hashes = TensorOps.sha256(end.weights), TensorOps.sha256(masters.weights.named)
    return Replay(*hashes, missed / (moved or 1.0), replica.profile)
