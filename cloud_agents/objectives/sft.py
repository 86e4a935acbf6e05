"""Supervised training: the cross-entropy of the next token, wherever a token counts."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from cloud_agents.config import Settings
from cloud_agents.data import Corpus, prepare
from cloud_agents.engine.batch import Padded, TokenRow
from cloud_agents.engine.loss import Prediction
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
        sums = [("loss", outcome.loss), *outcome.extra_losses.items()]
        return {name: total / outcome.tokens for name, total in sums}

    def sums(self, prediction: Prediction, batch: Padded) -> dict[str, Tensor]:
        each = functional.cross_entropy(prediction.logits, prediction.targets, reduction="none")
        return {"loss": each.sum(), **prediction.extra_losses}
