"""Doing a run's steps again in this process, to see whether they lead to the same weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Profile
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.models import LocalModel
from cloud_agents.training.plan import Plan
from cloud_agents.training.reducer import Reducer
from cloud_agents.training.results import Referee
from cloud_agents.training.weights import MasterWeights
from cloud_agents.transport.codecs import CODECS


class Replay(NamedTuple):
    """This is how a replay ended.

    `distance` is from the recorded weights, as a share of their move.
    """

    recorded_sha256: str
    replayed_sha256: str
    distance: float
    profile: Profile


def replay(
    config: Settings,
    plan: Plan,
    fingerprint: RunFingerprint,
    start: Checkpoint | None,
    end: Checkpoint,
    device: torch.device,
    on_step: Callable[[int], None],
) -> Replay:
    if config.mode == "async":
        raise ConfigError("a run in mode: async depends on timings, so it cannot be replayed")
    source, recorded = fingerprint.source, end.state.profile
    replica = source.replica(device, (recorded and recorded.threads) or 1, plan.objective)
    referee = Referee(CODECS[config.compression], lambda: replica)
    weights, reducer = (
        MasterWeights(config, fingerprint, start),
        Reducer(source.layout, plan.objective),
    )
    target = Flat(source.layout)
    target.fill(end.weights)
    moved = float(torch.dist(weights.masters.values, target.values))

    step, rows = start.state.step if start else 0, plan.source()
    while step < end.state.step:
        steps = plan.round_after(step)
        model = LocalModel(replica, weights.previous or weights.current, weights.reference)
        specs, skipped = plan.round_of(steps, rows, model)
        replica.weights.values.copy_(model.weights.values)
        for spec in specs:
            reducer.add(referee.gradient(spec))
        reducer.add(skipped)
        weights.step(reducer.mean_gradient(steps))
        on_step(step := steps[-1])

    missed = float(torch.dist(weights.masters.values, target.values))
    hashes = TensorOps.sha256(end.weights), TensorOps.sha256(weights.masters.named)
    return Replay(*hashes, missed / (moved or 1.0), replica.profile)
