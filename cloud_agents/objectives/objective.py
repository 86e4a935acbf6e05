"""What the loop and the agents ask of an objective, and what an objective may ask of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Protocol

from cloud_agents.engine.loss import Loss
from cloud_agents.jobs import JobType, Outcome
from cloud_agents.objectives.batches import Batches, Split
from cloud_agents.objectives.scoring import Answer, Scoring
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import TokenRow

TEST = "test"  # The names of an evaluation's requests begin so.

Metrics = dict[str, float]


class Means(NamedTuple):
    """These are means over one source's held-out rows."""

    metrics: Metrics
    divisor: int


class Model(Protocol):
    """This is one version of the weights, on the pool's agents or in this process."""

    def run(self, *requests: Request) -> list[Output]:
        """Do work that needs no gradient, and wait for it."""


class Cache(Protocol):
    """A cache is the objective's journal, which keeps what a resume must not compute again."""

    def read(self) -> Iterable[Mapping[str, Any]]: ...

    def write(self, line: dict[str, Any], outcome: Outcome | None = None) -> None: ...

    def note(self, outcome: Outcome) -> None:
        """Hear that the run uses a result which was computed earlier."""


class Objective(ABC):
    """An objective makes a run's rows on the coordinator. The agents need only its loss."""

    loss_type: ClassVar[Callable[..., Loss]]
    evaluated_figures: ClassVar[Sequence[str]] = ()

    def __init__(self, batches: Batches, scoring: Scoring, cache: Cache | None = None) -> None:
        self.batches, self.scoring, self.cache = batches, scoring, cache
        self.loss = type(self).loss_type(**batches.config.objective_settings.loss_options)

    @abstractmethod
    def batch(self, step: int, model: Model) -> Split:
        """Return the step's rows. It may wait while the model generates or scores them."""

    @abstractmethod
    def evaluate(self, step: int, model: Model, answers: Sequence[Sequence[Answer]]) -> list[Means]:
        """Return `loss` and further figures of each held-out source, which gave these answers."""

    def teacher_requests(self, *, trains: bool = True) -> Sequence[Callable[[], Request]]:
        """Return what a teacher has yet to do before the first step, or only to evaluate."""
        return ()

    def metrics(self, outcome: Outcome | None, rows: Sequence[TokenRow]) -> Metrics:
        """Return the means over these rows. Skipped rows alone have no outcome."""
        extra = outcome.extra_losses if outcome else {}
        sums = {"loss": outcome.loss if outcome else 0.0}
        sums |= {name: extra[name] for name in self.loss.figures if name in extra}
        return {name: total / self.loss.divisor(rows) for name, total in sums.items()}

    def held_out_means(self, step: int, model: Model, splits: Sequence[Split]) -> list[Means]:
        outputs = model.run(*held_out_requests("evaluation", step, splits))
        return [
            Means(self.metrics(output.outcome, split.rows), self.loss.divisor(split.rows))
            for split, output in zip(splits, outputs, strict=True)
        ]


def held_out_requests(kind: JobType, step: int, splits: Sequence[Split]) -> list[Request]:
    """Return a request for each source. Leaves are numbered on, so that jobs' keys differ."""
    name = TEST if kind == "evaluation" else f"{TEST}-{kind}"
    firsts = accumulate((len(split.leaves) for split in splits), initial=0)
    pairs = zip(splits, firsts, strict=False)
    return [split.request(kind, step, name)._replace(first=first) for split, first in pairs]
