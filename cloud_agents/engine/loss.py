"""What the engine needs to know of an objective, and what it gives one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from cloud_agents.engine.batch import Batch
from cloud_agents.engine.logits import Readout, log_probs, tempered
from cloud_agents.jobs import TopK
from cloud_agents.work.rows import TokenRow, counted_tokens


class Prediction(NamedTuple):
    """A prediction has what the loss's readout gave for each counted token, row after row.

    `extra_losses` are those of the router and the extra heads, summed over the counted tokens.
    """

    values: Tensor
    details: Tensor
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

    def readout(self, batch: Batch) -> Readout:
        """Return what to keep of the logits. By default that is each token's log-probability."""
        return lambda logits, targets, _: (
            log_probs(logits, targets, self.temperature),
            logits.new_empty(len(logits), 0),
        )

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        """Return `loss`, and any further losses or figures by name, each summed over the batch."""


class Recorder(Loss):
    """A recorder takes a loss's place, and keeps each row's log-probabilities by its `number`.

    With `top`, it also keeps the likeliest tokens at each place.
    """

    def __init__(self, loss: Loss, top: TopK | None = None) -> None:
        self.rows_together, self.temperature, self._top = loss.rows_together, loss.temperature, top
        self._found: dict[int, tuple[Tensor, Tensor]] = {}

    def readout(self, batch: Batch) -> Readout:
        if not (top := self._top):
            return super().readout(batch)

        def with_the_top(logits: Tensor, targets: Tensor, _: slice) -> tuple[Tensor, Tensor]:
            every = tempered(logits[:, : top.vocabulary], self.temperature).log_softmax(-1)
            likeliest, tokens = every.topk(top.k)
            # No vocabulary is so large that fp32 would round an id.
            return every.gather(1, targets[:, None])[:, 0], torch.cat(
                [likeliest, tokens.float()], 1
            )

        return with_the_top

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        for row, values, details in zip(
            batch.rows, *map(batch.by_row, prediction[:2]), strict=True
        ):
            if len(values):
                self._found[int(row.arrays["number"][0])] = values, details
        return {"loss": -prediction.values.sum()}

    def row(self, number: int) -> TokenRow:
        """Return what was found of a row. In a group, that is nothing of other ranks' rows."""
        k = self._top.k if self._top else 0
        found = self._found.get(number) or (torch.empty(0), torch.empty(0, 2 * k))
        row = TokenRow.uncounted([]).with_arrays(log_probs=found[0].cpu().numpy())
        if not k:
            return row
        details = found[1].cpu().numpy()
        return row.with_arrays(
            top_log_probs=details[:, :k], top_tokens=details[:, k:].astype("int32")
        )
