"""What a step and a run measured, as `metrics.jsonl` and `summary.json` hold it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from cloud_agents.checkpoints.state import RunState
from cloud_agents.jobs import Outcome
from cloud_agents.training.results import Gradient

SUMMARY_FORMAT = 1

Summary = dict[str, Any]


@dataclass
class Tally:
    """The small parts of a step's results, kept as their gradients go by."""

    agents: list[str] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)

    def passing(self, gradients: Iterable[Gradient]) -> Iterator[Mapping[str, Tensor]]:
        for gradient in gradients:
            self.agents.append(gradient.agent)
            self.outcomes.append(gradient.outcome)
            yield gradient.sums.named

    @property
    def tokens(self) -> int:
        return sum(outcome.tokens for outcome in self.outcomes)

    def losses(self) -> dict[str, float]:
        sums: Counter[str] = Counter()
        for outcome in self.outcomes:
            sums.update({"loss": outcome.loss})
            sums.update(outcome.extra_losses)
        return {name: total / self.tokens for name, total in sums.items()}


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def summarise(state: RunState, data_sha256: str, weights_sha256: str, planned: int) -> Summary:
    copied = {"examples", "tokens", "eval_loss", "seconds", "bytes_up", "bytes_down"}
    copied |= {"jobs_reissued", "best_step", "best_eval_loss"}
    return {
        "format": SUMMARY_FORMAT,
        "steps": state.step,
        "stopped_early": state.step < planned,
        **state.model_dump(include=copied),
        "eval_perplexity": None if state.eval_loss is None else perplexity(state.eval_loss),
        "data_sha256": data_sha256,
        "weights_sha256": weights_sha256,
        "bit_exact": not state.inexact,
        "bit_exact_reason": "; ".join(state.inexact) or None,
    }
