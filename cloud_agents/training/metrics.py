"""What a step and a run measured, as `metrics.jsonl` and `summary.json` hold it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from cloud_agents.checkpoints.journal import Line
from cloud_agents.checkpoints.state import RunState
from cloud_agents.engine.batch import counted_tokens
from cloud_agents.engine.local_steps import added
from cloud_agents.jobs import Outcome
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.reducer import Gradient

SUMMARY_FORMAT = 1

Summary = dict[str, Any]


@dataclass
class Tally:
    """The small parts of a round's results, kept as their gradients go by."""

    results: list[Gradient] = field(default_factory=list)

    def passing(self, gradients: Iterable[Gradient]) -> Iterator[tuple[Flat, int]]:
        for gradient in gradients:
            self.results.append(gradient._replace(sums=Flat({})))
            yield gradient.sums, gradient.outcome.tokens

    @property
    def outcome(self) -> Outcome:
        return added([result.outcome for result in self.results])

    def lines(self, steps: range, norm: float) -> Iterator[Line]:
        """One for each step. Of local steps, the norm is the mean of the jobs' own."""
        whole = self.outcome
        extra = {str(name): total / whole.tokens for name, total in whole.extra_losses.items()}
        for index, step in enumerate(steps):
            at_work = [result for result in self.results if result.share.hands[index]]
            loss, tokens = whole.loss, whole.tokens
            if whole.step_losses:
                loss = sum(result.outcome.step_losses[index] for result in at_work)
                tokens = sum(counted_tokens(result.share.hands[index]) for result in at_work)
                norm = fmean(result.outcome.step_norms[index] for result in at_work)
            yield {
                "step": step,
                "loss": loss / tokens,
                **extra,
                "grad_norm": norm,
                "tokens": tokens,
            }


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
