"""Doing a run's steps again in this process, to see whether they lead to the same weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Profile
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.inputs import Inputs
from cloud_agents.training.plan import JobSpec
from cloud_agents.training.weights import Model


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
    if inputs.config.mode == "async":
        raise ConfigError("a run in mode: async depends on timings, so it cannot be replayed")
    recorded = end.state.profile
    replica = inputs.replica(device, (recorded and recorded.threads) or 1)
    model, target = Model(inputs, start), Flat(inputs.source.layout)
    target.fill(end.weights)
    moved = float(torch.dist(model.weights.values, target.values))
    received = Flat(target.layout)

    def gradient(share: JobSpec) -> tuple[Flat, int]:
        tokens = inputs.compute(replica, share).tokens
        received.values.copy_(replica.gradients.values)
        return received, tokens

    step = start.state.step if start else 0
    while step < end.state.step:
        steps = inputs.plan.round_after(step)
        step = steps[-1]
        replica.weights.values.copy_((model.previous or model.current).values)
        model.apply(*model.direction(map(gradient, inputs.plan.jobs_for(steps)), step), step)
        on_step(step)

    missed = float(torch.dist(model.weights.values, target.values))
    hashes = TensorOps.sha256(end.weights), TensorOps.sha256(model.weights.named)
    return Replay(*hashes, missed / (moved or 1.0), replica.profile)
