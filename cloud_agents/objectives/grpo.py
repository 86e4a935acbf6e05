"""Group relative policy optimisation (Shao et al., 2024), with one update for each batch.

A row is a prompt with one answer. It has the answer's `advantage` and `reward`, and with `beta`
its tokens' log-probabilities under the weights before the first step, as `reference`.
With tools, an answer is a whole episode, in which the results do not count.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np
from torch import Tensor

from cloud_agents.engine.batch import Batch
from cloud_agents.engine.loss import Loss, Prediction
from cloud_agents.jobs import Outcome
from cloud_agents.objectives.batches import Split
from cloud_agents.objectives.episodes import answers_to
from cloud_agents.objectives.objective import Means, Metrics, Model, Objective
from cloud_agents.objectives.scoring import Answer
from cloud_agents.work.rows import TokenRow

FLAT_STEPS = 10  # After so many steps with no difference in any group, the user hears of it.

log = logging.getLogger(__name__)


@dataclass
class PolicyGradient(Loss):
    """A step's loss is the mean over all its answers' tokens."""

    temperature: float = 1.0
    beta: float = 0.0

    dropout = False
    figures = ("kl",)

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        own, rows = prediction.values, batch.rows
        repeated = [row.arrays["advantage"].repeat(row.counted.sum()) for row in rows]
        ratio = (own - own.detach()).exp()  # It is 1, and has the gradient of the policy.
        loss = -(ratio * batch.on_device(np.concatenate(repeated))).sum()
        if not self.beta:
            return {"loss": loss}
        gap = batch.per_token("reference") - own
        kl = (ratio * (gap.exp() - gap - 1)).sum()
        return {"loss": loss + self.beta * kl, "kl": kl}


class GroupRelative(Objective):
    loss_type = PolicyGradient
    _flat_steps = 0

    def batch(self, step: int, model: Model) -> Split:
        settings, answers = self.batches.config.grpo, self._answers(step, model)
        scored = self.scoring.scored(self.scoring.rewards, answers, step - 1)
        rewards = np.array([self._reward(answer) for answer in scored])
        groups = rewards.reshape(-1, settings.num_generations)
        found = np.concatenate([advantages(group) for group in groups])
        self._note_if_flat(found, step)
        rows = list(map(_row, answers, found, rewards))
        if not settings.beta:
            needed = [row for row in rows if row.arrays["advantage"][0]]
            skipped = [row for row in rows if not row.arrays["advantage"][0]]
            return self._split(needed, step)._replace(skipped=skipped)
        split = self._split(rows, step)
        (output,) = model.run(split.request("reference", step, "reference"))
        return split.with_arrays(reference=[row.arrays["log_probs"] for row in output.rows])

    def evaluate(self, step: int, model: Model, answers: Sequence[Sequence[Answer]]) -> list[Means]:
        """Give minus the mean reward as the loss, so that lower is better here too."""
        rewards = [[self._reward(answer) for answer in own] for own in answers]
        return [Means({"loss": 0 - _mean(own)}, max(1, np.isfinite(own).sum())) for own in rewards]

    def metrics(self, outcome: Outcome | None, rows: Sequence[TokenRow]) -> Metrics:
        rewards = [float(row.arrays["reward"][0]) for row in rows]
        more = {"reward": _mean(rewards), "answer_length": self.loss.divisor(rows) / len(rows)}
        if self.scoring.tools:
            more["tool_calls"] = fmean(row.arrays["tool_calls"][0] for row in rows)
        return super().metrics(outcome, rows) | more

    def _answers(self, step: int, model: Model) -> list[Answer]:
        settings, prompts = self.batches.config.grpo, self.batches.split(step, trains=False)
        sampling = self.scoring.sampling(settings.num_generations, settings.temperature)
        request = prompts.request("generation", step, "answers")._replace(sampling=sampling)
        questions = list(filter(None, map(self.batches.corpus.train.question, prompts.examples)))
        return answers_to(questions, request, model, self.scoring, self.scoring.rewards, step - 1)

    def _split(self, rows: Sequence[TokenRow], step: int) -> Split:
        """Cut the rows into an even number of leaves, of at most one prompt's answers each.

        Neighbours go on sharing their prompt.
        """
        size = self.batches.config.grpo.num_generations
        count = self.batches.leaves.count(2 * math.ceil(len(rows) / size / 2))
        edges = [len(rows) * leaf // count for leaf in range(1, count + 1)]
        parts = (rows[start:end] for start, end in pairwise([0, *edges]) if start < end)
        return Split(self.batches.seeded(step, parts), size)

    def _reward(self, answer: Answer) -> float:
        """Return the rewards' sum, or NaN if none of them has judged the answer."""
        given = [answer.scores[reward.name] for reward in self.scoring.rewards]
        known = [value for value in given if value is not None]
        return sum(known) if known else np.nan

    def _note_if_flat(self, found: np.ndarray, step: int) -> None:
        self._flat_steps = 0 if found.any() else self._flat_steps + 1
        if self._flat_steps == FLAT_STEPS:
            log.warning(
                "The run has nothing to learn from: since step %d, all answers to a prompt have "
                "had the same reward. Unless the task is solved, give a reward for coming near, "
                "raise grpo.temperature or max_new_tokens, or first train on examples.",
                step - FLAT_STEPS + 1,
            )


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Return how far each of one prompt's answers is above the others. An unjudged one has 0."""
    known = rewards[~np.isnan(rewards)]
    if len(set(known)) < 2:
        return np.zeros(len(rewards))
    return np.asarray(np.nan_to_num((rewards - known.mean()) / (known.std(ddof=1) + 1e-4)))


def _mean(rewards: Sequence[float]) -> float:
    return fmean([reward for reward in rewards if not np.isnan(reward)] or [0])


def _row(answer: Answer, advantage: float, reward: float) -> TokenRow:
    episode = answer.episode
    row = TokenRow.answered(
        answer.question.tokens, answer.tokens, episode.counted if episode else True
    )
    row = row.with_arrays(tool_calls=episode.calls) if episode else row
    return row.with_arrays(advantage=np.float32(advantage), reward=np.float32(reward))
