"""What the loop and the agents ask of an objective, and what an objective may ask of the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from cloud_agents.engine.batch import Found, Task, TokenRow
from cloud_agents.engine.local_steps import added
from cloud_agents.engine.loss import Loss
from cloud_agents.jobs import Outcome
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.scores import Answer, Scoring

TEST = "test"  # The names of an evaluation's jobs begin so.

Metrics = dict[str, float]


class Model(Protocol):
    """This is one version of the weights, on the pool's agents or in this process."""

    def perform(self, name: str, tasks: Sequence[Task]) -> list[Found]:
        """Do jobs that need no gradient. A reference job gets the weights before the first step."""

    def note_scoring(self) -> None:
        """Hear that the user's functions are at work, until the next jobs."""


class StepRows(NamedTuple):
    """These are the rows of each job. The `skipped` ones count, and have no gradient."""

    jobs: Sequence[Sequence[TokenRow]]
    skipped: Sequence[TokenRow] = ()


class Memo(NamedTuple):
    """A memo keeps what is costly to compute again, across a resume."""

    earlier: Sequence[Mapping[str, Any]] = ()
    write: Callable[[dict[str, Any]], None] = lambda _: None


class RowSource(Protocol):
    """A source makes an objective's rows on the coordinator, for as long as a term lasts."""

    def for_step(self, step: int, model: Model) -> StepRows: ...

    def evaluate(self, model: Model, answers: Sequence[Answer]) -> Metrics:
        """Return `loss` and further figures of the held-out rows, which gave these answers."""


class Objective(Loss, Protocol):
    """An objective is a loss, with the rows that it learns from and the metrics that it logs."""

    def source(self, batches: Batches, scoring: Scoring, memo: Memo) -> RowSource: ...

    def metrics(self, outcomes: Sequence[Outcome], rows: Sequence[TokenRow]) -> Metrics:
        """Return the means over these rows, from the outcomes of their jobs."""
        whole = added(outcomes) if outcomes else None
        sums = [("loss", whole.loss), *whole.extra_losses.items()] if whole else [("loss", 0.0)]
        return {name: total / self.divisor(rows) for name, total in sums}


def held_out_metrics(
    objective: Objective, model: Model, jobs: Sequence[Sequence[TokenRow]], batch_size: int
) -> Metrics:
    found = model.perform(TEST, [Task([rows], batch_size, 0, "evaluation") for rows in jobs])
    return objective.metrics([each.outcome for each in found], [r for rows in jobs for r in rows])


def reference_of(
    model: Model, name: str, jobs: Sequence[Sequence[TokenRow]], batch_size: int
) -> list[list[np.ndarray]]:
    """Return each row's log-probabilities under the weights before the first step, by job."""
    found = model.perform(name, [Task([rows], batch_size, 0, "reference") for rows in jobs])
    return [[row.values for row in each.rows] for each in found]
