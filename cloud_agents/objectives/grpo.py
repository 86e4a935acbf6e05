"""Group relative policy optimisation (Shao et al., 2024), with one update for each batch.

A row is a prompt with one answer. Its values are the answer's advantage and reward, and then,
with `beta`, its tokens' log-probabilities under the reference.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from torch import Tensor

from cloud_agents.engine.batch import Batch, Task, TokenRow
from cloud_agents.engine.loss import Prediction
from cloud_agents.jobs import Outcome
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.objective import (
    Memo,
    Metrics,
    Model,
    Objective,
    RowSource,
    StepRows,
    reference_of,
)
from cloud_agents.objectives.scores import Answer, Scoring

ADVANTAGE, REWARD, REFERENCE = range(3)
FLAT_STEPS = 10  # After so many steps with no difference in any group, the user hears of it.

log = logging.getLogger(__name__)


@dataclass
class GroupRelative(Objective):
    """A step's loss is the mean over all its answers' tokens."""

    temperature: float = 1.0
    beta: float = 0.0

    dropout = False

    def sums(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        own, rows = prediction.log_probs, batch.rows
        repeated = [np.full(row.counted.sum(), row.values[ADVANTAGE]) for row in rows]
        ratio = (own - own.detach()).exp()  # It is 1, and has the gradient of the policy.
        loss = -(ratio * batch.on_device(np.concatenate(repeated))).sum()
        if not self.beta:
            return {"loss": loss}
        gap = batch.on_device(np.concatenate([row.values[REFERENCE:] for row in rows])) - own
        kl = (ratio * (gap.exp() - gap - 1)).sum()
        return {"loss": loss + self.beta * kl, "kl": kl}

    def metrics(self, outcomes: Sequence[Outcome], rows: Sequence[TokenRow]) -> Metrics:
        rewards = [float(row.values[REWARD]) for row in rows]
        more = {"reward": _mean(rewards), "answer_length": self.divisor(rows) / len(rows)}
        return super().metrics(outcomes, rows) | more

    def source(self, batches: Batches, scoring: Scoring, memo: Memo) -> RowSource:
        return _Groups(self, batches, scoring)


class _Groups:
    def __init__(self, objective: GroupRelative, batches: Batches, scoring: Scoring) -> None:
        self._objective, self._batches, self._scoring = objective, batches, scoring
        self._flat_steps = 0

    def for_step(self, step: int, model: Model) -> StepRows:
        config, answers = self._batches.config, self._answers(step, model)
        model.note_scoring()
        scored = self._scoring.scored(self._scoring.rewards, answers, step - 1)
        rewards = np.array([self._reward(answer) for answer in scored])
        groups = rewards.reshape(-1, config.grpo.num_generations)
        found = np.concatenate([advantages(group) for group in groups])
        self._note_if_flat(found, step)
        rows = [_row(a).given(*both) for a, *both in zip(answers, found, rewards, strict=True)]
        if not self._objective.beta:
            skipped = [row for row in rows if not row.values[ADVANTAGE]]
            needed = [row for row in rows if row.values[ADVANTAGE]]
            return StepRows(_cut(needed, config.jobs_per_step), skipped)
        jobs = _cut(rows, config.jobs_per_step)
        reference = reference_of(model, f"reference-{step}", jobs, config.micro_batch)
        return StepRows(
            [
                [row.given(row.values, more) for row, more in zip(job, own, strict=True)]
                for job, own in zip(jobs, reference, strict=True)
            ]
        )

    def evaluate(self, model: Model, answers: Sequence[Answer]) -> Metrics:
        """Give the reward with its sign turned as the loss, so that lower is better here too."""
        return {"loss": 0 - _mean([self._reward(answer) for answer in answers])}

    def _answers(self, step: int, model: Model) -> list[Answer]:
        batches, config = self._batches, self._batches.config
        sampling = self._scoring.sampling(config.grpo.num_generations, config.grpo.temperature)
        dealt = batches.dealt(step)
        tasks = [
            Task(
                [batches.rows(job)],
                config.batch_size,
                batches.seed(step, number),
                "generation",
                sampling=sampling,
            )
            for number, job in enumerate(dealt)
        ]
        questions = [batches.corpus.train.question(index) for job in dealt for index in job]
        found = model.perform(f"answers-{step}", tasks)
        return self._scoring.answers(list(filter(None, questions)), found)

    def _reward(self, answer: Answer) -> float:
        """Return the rewards' sum, or NaN if none of them has judged the answer."""
        given = [answer.scores[reward.name] for reward in self._scoring.rewards]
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


def _row(answer: Answer) -> TokenRow:
    tokens = np.array(answer.question.tokens + answer.tokens, np.int32)
    return TokenRow(tokens, np.arange(len(tokens)) >= len(answer.question.tokens))


def _cut(rows: Sequence[TokenRow], jobs: int) -> list[Sequence[TokenRow]]:
    """Cut the rows into jobs of about equally many tokens. Neighbours go on sharing a prompt."""
    lengths = np.array([row.counted.sum() for row in rows])
    places = (jobs * (lengths.cumsum() - lengths / 2) / max(1, lengths.sum())).astype(int)
    return [[rows[i] for i in np.flatnonzero(places == job).tolist()] for job in np.unique(places)]
