"""What the loop and the agents ask of an objective."""

from collections.abc import Callable
from typing import Any, Protocol

from cloud_agents.config import Settings
from cloud_agents.data import Corpus
from cloud_agents.engine.loss import Loss
from cloud_agents.jobs import Outcome


class Objective(Loss, Protocol):
    """An objective is a loss, with the examples that it learns from and the metrics it logs."""

    name: str

    def read(
        self,
        config: Settings,
        tokenizer: Any,
        vocab_size: int,
        progress: Callable[[int, int], None] | None,
    ) -> Corpus:
        """Turn the user's files into examples."""

    def metrics(self, outcome: Outcome) -> dict[str, float]:
        """Return a step's figures for `metrics.jsonl`, from the sum of its jobs' outcomes."""
