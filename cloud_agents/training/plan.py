"""A run's rounds, and the requests for gradients that each is made of."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import NamedTuple

from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import Settings
from cloud_agents.data import Corpus
from cloud_agents.engine.schedule import Schedule
from cloud_agents.engine.source import ModelSource
from cloud_agents.jobs import PROTOCOL, RUN_ID, Inner, Pass, Run, Workload
from cloud_agents.objectives import OBJECTIVES, Objective
from cloud_agents.objectives.batches import Batches, Split
from cloud_agents.objectives.objective import Cache, Model
from cloud_agents.objectives.scoring import Scoring
from cloud_agents.training.workload import workload_of
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow


class Round(NamedTuple):
    """A round is one update of the weights: a step, or in `mode: local` several.

    It is one request, or one for each fixed job. `skipped` rows count, and have no gradient.
    """

    steps: range
    requests: Sequence[Request]
    skipped: Sequence[TokenRow] = ()

    @property
    def rows(self) -> list[TokenRow]:
        return [*(row for request in self.requests for row in request.rows), *self.skipped]


class Plan(Batches):
    """The plan says which steps make one update of the weights, and when the run is over."""

    def __init__(self, config: Settings, corpus: Corpus, trained_weights: int) -> None:
        super().__init__(config, corpus, trained_weights)
        self.inner = _inner_optimizer(config, self.steps)
        self.scoring = Scoring()

    def workload(self, source: ModelSource) -> Workload:
        return workload_of(self.config, source, self.longest_row)

    def objective(self, cache: Cache | None = None, scoring: Scoring | None = None) -> Objective:
        return OBJECTIVES[self.config.objective](self, scoring or self.scoring, cache)

    def round_after(self, step: int) -> range:
        """Return the steps that one update of the weights covers, all within one epoch."""
        return range(step + 1, min(self._end_of_round(step), self.steps) + 1)

    def is_over(self, state: RunState) -> bool:
        patience = self.config.early_stopping_patience
        out_of_patience = patience is not None and state.evaluations_without_gain >= patience
        return state.step >= self.steps or out_of_patience

    def is_between_rounds(self, step: int) -> bool:
        return self._end_of_round(step - 1) == step

    def is_evaluation_due(self, state: RunState) -> bool:
        """Say so before the first step, after the last, and every `eval_steps`."""
        if not len(self.corpus.held_out) or state.evaluated_at == state.step:
            return False
        return state.step in (0, self.steps) or state.has_passed(self.config.eval_steps)

    def round_of(self, steps: range, objective: Objective, model: Model) -> Round:
        """Return the round of these steps, which start from the `model`."""
        batches = [objective.batch(step, model) for step in steps]
        split = _joined(steps, batches) if self.inner else batches[0]
        whole = split.request("gradient_computation", steps.start)._replace(inner=self.inner)
        requests = [whole] if whole.leaves else []
        if self.leaves.are_jobs:
            requests = [whole._replace(leaves=[f], first=n) for n, f in enumerate(whole.leaves)]
        return Round(steps, requests, [row for each in batches for row in each.skipped])

    def _end_of_round(self, step: int) -> int:
        length = self.config.steps_per_round
        within = step % self.steps_per_epoch
        return step - within + min((within // length + 1) * length, self.steps_per_epoch)


def run_document(config: Settings, source: ModelSource, workload: Workload, steps: int = 1) -> Run:
    teacher = None
    if source.teacher and workload.teacher_pass:
        teacher = teachers_document(config, source.teacher, workload.teacher_pass)
    return Run(
        id=RUN_ID,
        protocol=PROTOCOL,
        recipe=source.recipe,
        layout=source.layout,
        objective=config.objective,
        options=config.objective_settings.loss_options,
        generates=config.generates,
        frozen_weights=source.frozen_weights,
        quantised_weights=source.quantised_weights,
        base_bytes=source.stored_bytes,
        workload=workload,
        codec=config.compression,
        inner=_inner_optimizer(config, steps),
        teacher=teacher,
    )


def teachers_document(config: Settings, teacher: ModelSource, largest: Pass) -> Run:
    whole = run_document(config, teacher, Workload(passes=[largest]))
    return whole.replace(generates=False, codec="none", inner=None)


def _joined(steps: range, splits: Sequence[Split]) -> Split:
    """Join each job's leaves of several local steps into one, whose rows name their step."""
    pairs = zip(steps, splits, strict=True)
    named = (each.with_arrays(step=[n] * len(each.rows)).leaves for n, each in pairs)
    jobs = (list(filter(None, job)) for job in zip_longest(*named))
    leaves = [Leaf([row for leaf in job for row in leaf.rows], job[0].seed) for job in jobs]
    return Split(leaves, max(split.batch_size for split in splits))


def _inner_optimizer(config: Settings, steps: int) -> Inner | None:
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
