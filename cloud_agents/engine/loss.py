"""The model's forward pass, and what the engine needs to know of an objective."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from cloud_agents.engine.batch import Batch
from cloud_agents.engine.logits import log_probs
from cloud_agents.engine.network import Network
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


def predict(
    network: Network,
    batch: Batch,
    embedded: Tensor | None,
    *,
    with_heads: bool,
    with_router: bool,
    scale: float,
    temperature: float,
) -> Prediction:
    """Run the model, and make logits only where a token counts.

    The positions are picked on their way into the output layer, so that whatever the model
    does after it, such as capping or scaling the logits, still happens. Where they are many, the
    output layer takes them in pieces instead. `scale` is that of the loss.
    A later stage of a pipeline has no embeddings, and gives something `embedded` in their place.
    """
    heads = list(network.heads) if with_heads else []
    places, wanted = zip(*(batch.counted(n) for n in range(1, len(heads) + 2)), strict=True)
    targets, layer = torch.cat(wanted), network.output_layer
    picked: list[Tensor] = []

    def pick(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        own, *further = (inputs[0].flatten(0, 1).index_select(0, each) for each in places)
        further = [h + functional.silu(head(h)) for head, h in zip(heads, further, strict=True)]
        picked.append(torch.cat([own, *further]))
        return picked[0][None, :1] if in_pieces else picked[0][None]

    in_pieces = layer.needs_pieces(len(targets))
    options: dict[str, Any] = {"output_router_logits": True} if with_router else {}
    options |= {"input_ids": batch.tokens} if embedded is None else {"inputs_embeds": embedded}
    with layer.module.register_forward_pre_hook(pick), layer.probing(in_pieces) as check:
        output = network.model(**batch.inputs, use_cache=False, **options)
    if heads and not picked:
        raise ValueError("this model's output layer cannot take multi_token_prediction")
    if not picked:
        logits = output.logits.flatten(0, 1).index_select(0, places[0])
        each = log_probs(logits, targets, temperature)
    elif in_pieces:
        check(output.logits)
        each = layer.log_probs(picked[0], targets, scale, temperature)
    else:
        each = log_probs(output.logits[0], targets, temperature)

    own, further = each.tensor_split([len(wanted[0])])
    extra = {"mtp_loss": -further.sum() / len(heads)} if heads else {}
    if with_router:
        extra["aux_loss"] = output.aux_loss.float() * len(own)
    return Prediction(own, extra)
