"""Supervised training: the cross-entropy of the next token, wherever a token counts."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from cloud_agents.engine.batch import Batch
from cloud_agents.engine.loss import Prediction
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.objective import (
    Memo,
    Metrics,
    Model,
    Objective,
    RowSource,
    StepRows,
    held_out_metrics,
)
from cloud_agents.objectives.scores import Answer, Scoring


class NextToken(Objective):
    """Every row stands alone, and a step's loss is the mean over all its counted tokens."""

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -prediction.log_probs.sum(), **prediction.extra_losses}

    def source(self, batches: Batches, scoring: Scoring, memo: Memo) -> RowSource:
        return _Examples(self, batches)


@dataclass
class _Examples:
    objective: NextToken
    batches: Batches

    def for_step(self, step: int, model: Model) -> StepRows:
        return StepRows([self.batches.rows(job) for job in self.batches.dealt(step)])

    def evaluate(self, model: Model, answers: Sequence[Answer]) -> Metrics:
        jobs, size = self.batches.held_out_jobs(), self.batches.config.batch_size
        return held_out_metrics(self.objective, model, jobs, size)
