"""Supervised training: the cross-entropy of the next token, wherever a token counts."""

from collections.abc import Sequence

from torch import Tensor

from cloud_agents.engine.batch import Batch
from cloud_agents.engine.loss import Loss, Prediction
from cloud_agents.objectives.batches import Split
from cloud_agents.objectives.objective import Means, Model, Objective
from cloud_agents.objectives.scoring import Answer


class NextToken(Loss):
    """Every row stands alone, and a step's loss is the mean over all its counted tokens."""

    figures = ("mtp_loss", "aux_loss")

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -prediction.values.sum(), **prediction.extra_losses}


class Supervised(Objective):
    loss_type = NextToken

    def batch(self, step: int, model: Model) -> Split:
        return self.batches.split(step)

    def evaluate(self, step: int, model: Model, answers: Sequence[Sequence[Answer]]) -> list[Means]:
        return self.held_out_means(step, model, self.batches.held_out)
