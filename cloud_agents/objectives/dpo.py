"""Direct preference optimisation (Rafailov et al., 2023), on pairs of a chosen and a rejected row.

A row's one value is its answer's summed log-probability under the reference.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cloud_agents.engine.batch import Batch, TokenRow
from cloud_agents.engine.loss import Prediction
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.objective import (
    TEST,
    Memo,
    Metrics,
    Model,
    Objective,
    RowSource,
    StepRows,
    held_out_metrics,
    reference_of,
)
from cloud_agents.objectives.scores import Answer, Scoring

# Agents change to the reference's weights and back once in so many steps.
STEPS_AHEAD = 32

log = logging.getLogger(__name__)


@dataclass
class Preference(Objective):
    """A step's loss is the mean over its pairs."""

    beta: float
    sft_weight: float

    rows_together = 2
    dropout = False

    def divisor(self, rows: Sequence[TokenRow]) -> int:
        return len(rows) // 2

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        own = torch.stack([row.sum() for row in batch.by_row(prediction.log_probs)])
        facts = [(row.values.sum(), row.counted.sum()) for row in batch.rows]
        reference, lengths = batch.on_device(facts).T
        chosen, rejected = (own - reference).view(-1, 2).T
        margin = self.beta * (chosen - rejected)
        cross_entropy = -own[::2] / lengths[::2].clamp(min=1)
        each = {
            "loss": self.sft_weight * cross_entropy - functional.logsigmoid(margin),
            "reward_accuracy": (margin > 0).float(),
            "reward_margin": margin,
        }
        return {name: (values * (lengths[::2] > 0)).sum() for name, values in each.items()}

    def source(self, batches: Batches, scoring: Scoring, memo: Memo) -> RowSource:
        return _Pairs(self, batches, memo)


class _Pairs:
    """A pair's reference always comes from its job of the first pass, so it has the same bits."""

    def __init__(self, objective: Preference, batches: Batches, memo: Memo) -> None:
        self._objective, self._batches, self._memo = objective, batches, memo
        self._size = batches.config.batch_size
        self._known = np.full((batches.examples, 2), np.nan, np.float32)
        self._held_out: list[list[TokenRow]] = []
        for line in memo.earlier:
            self._known[line["pairs"]] = line["log_probs"]

    def for_step(self, step: int, model: Model) -> StepRows:
        batches, dealt = self._batches, self._batches.dealt(step)
        while self._lacks(step):
            self._look_ahead(step if step <= batches.batches_per_pass else 1, model)
        return StepRows([_given(batches.rows(job), self._known[job].ravel()) for job in dealt])

    def evaluate(self, model: Model, answers: Sequence[Answer]) -> Metrics:
        if not self._held_out:
            jobs = self._batches.held_out_jobs()
            found = reference_of(model, f"{TEST}-reference", jobs, self._size)
            self._held_out = list(map(_given, jobs, map(_sums, found)))
        return held_out_metrics(self._objective, model, self._held_out, self._size)

    def _lacks(self, step: int) -> bool:
        return bool(np.isnan(self._known[self._batches.batch(step)]).any())

    def _look_ahead(self, first: int, model: Model) -> None:
        batches = self._batches
        last = min(batches.batches_per_pass, batches.steps)
        steps = list(islice(filter(self._lacks, range(first, last + 1)), STEPS_AHEAD))
        log.info("Computing the reference for steps %d to %d.", steps[0], steps[-1])
        dealt = [job for step in steps for job in batches.dealt(step)]
        rows = [batches.rows(job) for job in dealt]
        found = reference_of(model, f"reference-{steps[0]}", rows, self._size)
        for job, log_probs in zip(dealt, found, strict=True):
            self._known[job] = _sums(log_probs).reshape(-1, 2)
            self._memo.write({"pairs": job, "log_probs": self._known[job].tolist()})


def _sums(log_probs: Sequence[np.ndarray]) -> np.ndarray:
    """Add them as the loss does on a CPU, so that an untrained model's margins are exactly 0."""
    return np.array([torch.tensor(row).sum().item() for row in log_probs], np.float32)


def _given(rows: Sequence[TokenRow], sums: np.ndarray) -> list[TokenRow]:
    return [row.given(value) for row, value in zip(rows, sums, strict=True)]
