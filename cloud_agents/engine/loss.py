"""What the engine needs to know of an objective, and what it gives one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from cloud_agents.engine.batch import Batch
from cloud_agents.work.rows import TokenRow, counted_tokens


class Prediction(NamedTuple):
    """A prediction has the fp32 log-probability of each counted token, row after row.

    `extra_losses` are those of the router and the extra heads, summed over the counted tokens.
    """

    log_probs: Tensor
    extra_losses: dict[str, Tensor]


class Loss(Protocol):
    """A loss is a sum over rows and a divisor, so that any split of a batch gives the same mean.

    `rows_together` neighbours make one example, and no job or micro-batch may separate them.
    An example in which no token counts must add nothing: a pipeline fills up its batches with such.
    The logits are divided by `temperature`, and without `dropout` the model trains as it evaluates.
    `figures` names what else `sums` may give.
    """

    rows_together: int = 1
    temperature: float = 1.0
    dropout: bool = True
    figures: tuple[str, ...] = ()

    def divisor(self, rows: Sequence[TokenRow]) -> int:
        """Return what these rows add to the number by which the step's sums are divided."""
        return counted_tokens(rows)

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        """Return `loss`, and any further losses or figures by name, each summed over the batch."""


class Recorder(Loss):
    """A recorder takes a loss's place, and keeps each row's log-probabilities by its `number`."""

    def __init__(self, loss: Loss) -> None:
        self.rows_together, self.temperature = loss.rows_together, loss.temperature
        self.found: dict[int, Tensor] = {}

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        rows = zip(batch.rows, batch.by_row(prediction.log_probs), strict=True)
        self.found |= {int(row.arrays["number"][0]): own for row, own in rows if len(own)}
        return {"loss": -prediction.log_probs.sum()}
