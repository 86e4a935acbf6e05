"""Direct preference optimisation (Rafailov et al., 2023), on pairs of a chosen and a rejected row.

A row's `reference` is its answer's summed log-probability under the weights before the first step.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cloud_agents.engine.batch import Batch
from cloud_agents.engine.loss import Loss, Prediction
from cloud_agents.objectives.batches import Split
from cloud_agents.objectives.objective import Means, Model, Objective, held_out_requests
from cloud_agents.objectives.scoring import Answer
from cloud_agents.work.request import Output
from cloud_agents.work.rows import TokenRow

# Agents change to the reference's weights and back once in so many steps.
STEPS_AHEAD = 32

log = logging.getLogger(__name__)


@dataclass
class Preference(Loss):
    """A step's loss is the mean over its pairs."""

    beta: float
    sft_weight: float

    rows_together = 2
    dropout = False
    figures = ("reward_accuracy", "reward_margin")

    def divisor(self, rows: Sequence[TokenRow]) -> int:
        return len(rows) // 2

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        own = torch.stack([row.sum() for row in batch.by_row(prediction.values)])
        facts = [(row.arrays["reference"][0], row.counted.sum()) for row in batch.rows]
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


class DirectPreference(Objective):
    """A pair's reference always comes from its leaf of the first pass, so it has the same bits."""

    loss_type = Preference
    evaluated_figures = Preference.figures
    _held_out: Sequence[Split] = ()

    def batch(self, step: int, model: Model) -> Split:
        while self._lacks(step):
            self._look_ahead(step if step <= self.batches.batches_per_pass else 1, model)
        split = self.batches.split(step)
        return split.with_arrays(reference=self._known[split.examples].ravel())

    def evaluate(self, step: int, model: Model, answers: Sequence[Sequence[Answer]]) -> list[Means]:
        if not self._held_out:
            splits = self.batches.held_out
            pairs = zip(
                splits, model.run(*held_out_requests("reference", step, splits)), strict=True
            )
            self._held_out = [split.with_arrays(reference=_sums(own)) for split, own in pairs]
        return self.held_out_means(step, model, self._held_out)

    @cached_property
    def _known(self) -> np.ndarray:
        """Return each pair's two references, which are NaN until they are computed."""
        known = np.full((self.batches.examples, 2), np.nan, np.float32)
        for line in self.cache.read() if self.cache else ():
            known[line["pairs"]] = line["log_probs"]
        return known

    def _lacks(self, step: int) -> bool:
        return bool(np.isnan(self._known[self.batches.batch(step)]).any())

    def _look_ahead(self, first: int, model: Model) -> None:
        last = min(self.batches.batches_per_pass, self.batches.steps)
        steps = list(islice(filter(self._lacks, range(first, last + 1)), STEPS_AHEAD))
        log.info("Computing the reference for steps %d to %d.", steps[0], steps[-1])
        splits = {step: self.batches.split(step) for step in steps}
        requests = [split.request("reference", step, "reference") for step, split in splits.items()]
        for split, output in zip(splits.values(), model.run(*requests), strict=True):
            self._known[split.examples] = sums = _sums(output).reshape(-1, 2)
            line = {"pairs": split.examples, "log_probs": sums.tolist()}
            if self.cache:
                self.cache.write(line, output.outcome)


def _sums(output: Output) -> np.ndarray:
    """Add them as the loss does on a CPU, so that an untrained model's margins are exactly 0."""
    sums = [torch.tensor(row.arrays["log_probs"]).sum().item() for row in output.rows]
    return np.array(sums, np.float32)
