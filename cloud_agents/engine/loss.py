"""The model's forward pass, and what the engine needs to know of an objective."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from cloud_agents.engine.batch import Padded, TokenRow
from cloud_agents.engine.network import Network


class Prediction(NamedTuple):
    """A prediction has the fp32 logits for each counted token in `targets`, row after row.

    `extra_losses` are those of the router and the extra heads, summed over the counted tokens.
    """

    logits: Tensor
    targets: Tensor
    extra_losses: dict[str, Tensor]


class Loss(Protocol):
    """A loss is a sum over rows and a divisor, so that any split of a batch gives the same mean.

    `rows_together` neighbours make one example, and no job or micro-batch may separate them.
    An example in which no token counts must add nothing: a pipeline fills up its batches with such.
    """

    rows_together: int

    def divisor(self, rows: Sequence[TokenRow]) -> int:
        """Return what these rows add to the number by which the step's sums are divided."""

    def sums(self, prediction: Prediction, batch: Padded) -> dict[str, Tensor]:
        """Return `loss`, and any further losses by name, each summed over the batch."""


def predict(
    network: Network, batch: Padded, embedded: Tensor | None, *, with_heads: bool, with_router: bool
) -> Prediction:
    """Run the model, and make logits only where a token counts.

    The positions are picked on their way into the output layer, so that whatever the model
    does after it, such as capping or scaling the logits, still happens.
    A later stage of a pipeline has no embeddings, and gives something `embedded` in their place.
    """
    heads = list(network.heads) if with_heads else []
    ahead = range(1, len(heads) + 2)
    targets, *further_targets = (batch.tokens[:, n:][batch.counted[:, n:]] for n in ahead)
    picked = False

    def at_counted(values: Tensor, n: int) -> Tensor:
        return values[:, :-n][batch.counted[:, n:]]

    def pick(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        nonlocal picked
        picked = True
        own, *further = (at_counted(inputs[0], n) for n in ahead)
        further = [h + functional.silu(head(h)) for head, h in zip(heads, further, strict=True)]
        return torch.cat([own, *further])[None]

    options: dict[str, Any] = {"output_router_logits": True} if with_router else {}
    options |= {"input_ids": batch.tokens} if embedded is None else {"inputs_embeds": embedded}
    with network.model.get_output_embeddings().register_forward_pre_hook(pick):
        output = network.model(attention_mask=batch.attention, use_cache=False, **options)
    if heads and not picked:
        raise ValueError("this model's output layer cannot take multi_token_prediction")
    logits = (output.logits.squeeze(0) if picked else at_counted(output.logits, 1)).float()

    extra = {}
    if heads:
        logits, further = logits.split([len(targets), len(logits) - len(targets)])
        each = functional.cross_entropy(further, torch.cat(further_targets), reduction="none")
        extra["mtp_loss"] = each.sum() / len(heads)
    if with_router:
        extra["aux_loss"] = output.aux_loss.float() * len(targets)
    return Prediction(logits, targets, extra)
