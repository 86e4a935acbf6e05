"""A run's rounds, and the gradient jobs that each is made of."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import NamedTuple

from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import Settings
from cloud_agents.data import Corpus
from cloud_agents.engine.batch import Task, TokenRow
from cloud_agents.engine.schedule import Schedule
from cloud_agents.jobs import Inner
from cloud_agents.objectives import OBJECTIVES
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.objective import Memo, Model, RowSource
from cloud_agents.objectives.scores import Scoring


class JobSpec(NamedTuple):
    """A spec is one job's part of the batches of a round."""

    number: int
    task: Task

    @property
    def step(self) -> int:
        return self.task.first_step


class Skipped(NamedTuple):
    """These rows count in their step, and need no job, since their gradient is 0."""

    rows: Sequence[TokenRow]


class Round(NamedTuple):
    specs: list[JobSpec]
    skipped: Skipped


class Plan(Batches):
    """The plan says which steps make one update of the weights, and when the run is over."""

    def __init__(self, config: Settings, corpus: Corpus) -> None:
        super().__init__(config, corpus)
        self.objective = OBJECTIVES[config.objective](**config.objective_options)
        self.inner = inner_optimizer(config, self.steps)
        self.scoring = Scoring()

    def source(self, memo: Memo | None = None) -> RowSource:
        return self.objective.source(self, self.scoring, memo or Memo())

    def round_after(self, step: int) -> range:
        """Return the steps that one update of the weights covers, all within one epoch."""
        return range(step + 1, min(self._end_of_round(step), self.steps) + 1)

    def is_over(self, state: RunState) -> bool:
        patience = self.config.early_stopping_patience
        out_of_patience = patience is not None and state.evaluations_without_gain >= patience
        return state.step >= self.steps or out_of_patience

    def is_between_rounds(self, step: int) -> bool:
        return self._end_of_round(step - 1) == step

    def round_of(self, steps: range, source: RowSource, model: Model) -> Round:
        """Return the jobs of these steps, which start from the `model`."""
        rows, first = [source.for_step(step, model) for step in steps], steps.start
        size, inner = self.config.micro_batch, self.inner
        specs = [
            JobSpec(n, Task(job, size, self.seed(first, n), first_step=first, inner=inner))
            for n, job in enumerate(zip_longest(*(each.jobs for each in rows), fillvalue=()))
        ]
        return Round(specs, Skipped([row for each in rows for row in each.skipped]))

    def _end_of_round(self, step: int) -> int:
        length = self.config.steps_per_round
        within = step % self.steps_per_epoch
        return step - within + min((within // length + 1) * length, self.steps_per_epoch)


def inner_optimizer(config: Settings, steps: int) -> Inner | None:
    if config.mode != "local":
        return None
    local = config.local_settings
    return Inner(
        **{key: local[key] for key in local.keys() & Inner.model_fields},
        beta2=config.adam_beta2,
        epsilon=config.adam_epsilon,
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        schedule=asdict(Schedule.from_settings(config, steps)),
    )
