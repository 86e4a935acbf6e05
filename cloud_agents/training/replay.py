"""Doing a run's steps again in this process, to see whether they lead to the same weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.journal import read_journal
from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.config import Settings
from cloud_agents.engine.tree_sum import TreeSum
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Profile
from cloud_agents.objectives.tool_journal import ToolJournal
from cloud_agents.tensor_ops import Flat, TensorOps
from cloud_agents.training.local_model import LocalModel, local_replica, local_teacher
from cloud_agents.training.plan import Plan
from cloud_agents.training.reducer import mean_gradient
from cloud_agents.training.weights import MasterWeights
from cloud_agents.training.workload import largest_teacher_pass
from cloud_agents.transport.codecs import CODECS


class Replay(NamedTuple):
    """This is how a replay ended. `distance` is a share of the recorded weights' move."""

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
    source, recorded, step = fingerprint.source, end.state.profile, start.state.step if start else 0
    lines = partial(read_journal, config.output_dir / str(config.objective_settings.journal))
    journal = ToolJournal(lines, first_step=step, is_closed=True)
    objective = plan.objective(scoring=replace(plan.scoring, journal=journal))
    threads = (recorded and recorded.threads) or 1
    workload, place = plan.workload(source), (device, threads, objective.loss)
    replica = local_replica(config, source, workload, *place)
    teacher = partial(local_teacher, config, source, largest_teacher_pass(plan, workload), *place)
    tree = TreeSum(source.layout, CODECS[config.compression], device)
    weights, total = MasterWeights(config, fingerprint, start), Flat(source.layout)
    target = Flat(source.layout).fill(end.weights)
    moved = float(torch.dist(weights.masters.values, target.values))

    model = LocalModel(replica, tree, weights.previous or weights.current, weights.initial, teacher)
    while step < end.state.step:
        round = plan.round_of(plan.round_after(step), objective, model)
        outputs = map(model.compute, round.requests)
        weights.step(mean_gradient(round, outputs, objective.loss, into=total))
        on_step(step := round.steps[-1])

    missed = float(torch.dist(weights.masters.values, target.values))
    hashes = TensorOps.sha256(end.weights), TensorOps.sha256(weights.masters.named)
    return Replay(*hashes, missed / (moved or 1.0), replica.profile)
