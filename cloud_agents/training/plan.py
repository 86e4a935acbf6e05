"""Which examples each step trains on, and how they are dealt into jobs."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import Settings
from cloud_agents.data import Corpus, Example, Examples
from cloud_agents.engine.batch import Task
from cloud_agents.engine.schedule import Schedule
from cloud_agents.jobs import Inner
from cloud_agents.objectives import Objective

EVALUATION_JOB_FACTOR = 8  # Without gradients, a job of this many times the rows is still short.

Group = list[Example]


class JobSpec(NamedTuple):
    """A spec is one job's part of the batches of a round, which begins at `step`."""

    step: int
    number: int
    rows_by_step: list[list[Example]]
    seed: int

    @property
    def rows(self) -> list[Example]:
        return [row for rows in self.rows_by_step for row in rows]


class Plan:
    """The plan gives each step's jobs from its number alone, so a resume needs no more state."""

    def __init__(self, config: Settings, corpus: Corpus, objective: Objective) -> None:
        self.corpus, self.objective, self._config = corpus, objective, config
        self._examples = len(corpus.train) // objective.rows_together
        self._batches_per_pass = math.ceil(self._examples / config.global_batch)
        self._order: tuple[int, np.ndarray] | None = None
        self.steps_per_epoch = config.steps_per_epoch or self._batches_per_pass
        self.steps = config.max_steps or config.num_epochs * self.steps_per_epoch
        self.inner = _inner_optimizer(config, self.steps) if config.mode == "local" else None

    def batch(self, step: int) -> list[int]:
        """Return the examples of a step, which counts from 1. Each pass has an order of its own."""
        number, index = divmod(step - 1, self._batches_per_pass)
        if self._order is None or self._order[0] != number:
            # NumPy promises that this generator, unlike its newer ones, will never change.
            generator = np.random.RandomState([self._config.seed, number])
            self._order = number, generator.permutation(self._examples)
        size = self._config.global_batch
        return [int(i) for i in self._order[1][index * size : (index + 1) * size]]

    def round_after(self, step: int) -> range:
        """Return the steps that one update of the weights covers, all within one epoch."""
        return range(step + 1, min(self._end_of_round(step), self.steps) + 1)

    def is_over(self, state: RunState) -> bool:
        patience = self._config.early_stopping_patience
        out_of_patience = patience is not None and state.evaluations_without_gain >= patience
        return state.step >= self.steps or out_of_patience

    def is_between_rounds(self, step: int) -> bool:
        return self._end_of_round(step - 1) == step

    def jobs_for(self, steps: range) -> list[JobSpec]:
        train, jobs = self.corpus.train, self._config.jobs_per_step
        dealt = [deal(self._groups(train, self.batch(step)), jobs) for step in steps]
        return [
            JobSpec(steps.start, number, list(rows), self._seed(steps.start, number))
            for number, rows in enumerate(zip_longest(*dealt, fillvalue=[]))
        ]

    def evaluation_jobs(self, step: int) -> list[JobSpec]:
        config, held_out = self._config, self.corpus.held_out
        groups = self._groups(held_out, range(len(held_out) // self.objective.rows_together))
        rounds = math.ceil(len(groups) / (config.global_batch * EVALUATION_JOB_FACTOR))
        dealt = deal(groups, rounds * config.jobs_per_step)
        return [JobSpec(step, number, [rows], 0) for number, rows in enumerate(dealt)]

    def task(self, spec: JobSpec) -> Task:
        """Return a gradient job as an agent's engine gets it, to be computed in this process."""
        batch_size = self._config.batch_size
        return Task(spec.rows_by_step, batch_size, spec.seed, True, spec.step, self.inner)

    def _groups(self, rows: Examples, examples: Sequence[int]) -> list[Group]:
        size = self.objective.rows_together
        return [[rows[size * example + n] for n in range(size)] for example in examples]

    def _end_of_round(self, step: int) -> int:
        length = self._config.steps_per_round
        within = step % self.steps_per_epoch
        return step - within + min((within // length + 1) * length, self.steps_per_epoch)

    def _seed(self, step: int, index: int) -> int:
        digest = hashlib.sha256(f"{self._config.seed}:{step}:{index}".encode()).digest()
        return int.from_bytes(digest[:4])


def deal(groups: Sequence[Group], jobs: int) -> list[list[Example]]:
    """Give each job equally many groups, give or take one, and about equally many tokens."""
    lengths = np.array([sum(len(row.tokens) for row in group) for group in groups])
    longest_first = np.argsort(-lengths, kind="stable")
    dealt = [longest_first[start::jobs].copy() for start in range(min(jobs, len(groups)))]
    for _ in groups:
        loads = [lengths[job].sum() for job in dealt]
        heavy, light = dealt[int(np.argmax(loads))], dealt[int(np.argmin(loads))]
        gap = max(loads) - min(loads)
        if gap <= max(loads) / 200:
            break
        gaps = np.abs(gap - 2 * np.subtract.outer(lengths[heavy], lengths[light]))
        give, take = np.unravel_index(gaps.argmin(), gaps.shape)
        if gaps[give, take] >= gap:
            break
        heavy[give], light[take] = light[take], heavy[give]
    # Rows of like length then share a micro-batch, and need the least padding.
    ordered = [sorted(job, key=lambda i: (-lengths[i], i)) for job in dealt]
    return [[row for i in job for row in groups[i]] for job in ordered]


def _inner_optimizer(config: Settings, steps: int) -> Inner:
    local = config.local_settings
    return Inner(
        **{key: local[key] for key in local.keys() & Inner.model_fields},
        beta2=config.adam_beta2,
        epsilon=config.adam_epsilon,
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        schedule=asdict(Schedule.of(config, steps)),
    )
