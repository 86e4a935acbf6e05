"""Supervised training: the cross-entropy of the next token, wherever a token counts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cloud_agents.config import Settings
from cloud_agents.data import Corpus, prepare
from cloud_agents.engine.batch import Padded, TokenRow
from cloud_agents.engine.network import Network
from cloud_agents.jobs import Outcome


class NextToken:
    """Every row stands alone, and a step's loss is the mean over all its counted tokens."""

    name = "sft"
    rows_together = 1

    def read(
        self,
        config: Settings,
        tokenizer: Any,
        vocab_size: int,
        progress: Callable[[int, int], None] | None,
    ) -> Corpus:
        return prepare(config, tokenizer, vocab_size=vocab_size, progress=progress)

    def divisor(self, rows: Sequence[TokenRow]) -> int:
        return sum(int(counted.sum()) for _, counted in rows)

    def metrics(self, outcome: Outcome) -> dict[str, float]:
        sums = {"loss": outcome.loss, **outcome.extra_losses}
        return {str(name): total / outcome.tokens for name, total in sums.items()}

    def sums(
        self,
        network: Network,
        batch: Padded,
        embedded: Tensor | None,
        *,
        with_heads: bool,
        with_router: bool,
    ) -> dict[str, Tensor]:
        """Logits are made only where a token counts.

        The positions are picked on their way into the output layer, so that whatever the model
        does after it, such as capping or scaling the logits, still happens.
        A later stage of a pipeline has no embeddings, and gives something `embedded` in their place.
        """
        heads = list(network.heads) if with_heads else []
        ahead = range(1, len(heads) + 2)
        targets = [batch.tokens[:, n:][batch.counted[:, n:]] for n in ahead]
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
        logits = output.logits.squeeze(0) if picked else at_counted(output.logits, 1)

        each = functional.cross_entropy(logits.float(), torch.cat(targets), reduction="none")
        tokens = len(targets[0])
        losses = {"loss": each[:tokens].sum()}
        if heads:
            losses["mtp_loss"] = each[tokens:].sum() / len(heads)
        if with_router:
            losses["aux_loss"] = output.aux_loss.float() * tokens
        return losses
