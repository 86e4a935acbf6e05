"""The training loop of one term, and its step."""

from dataclasses import replace
from functools import partial

from cloud_agents.checkpoints.term import Term
from cloud_agents.jobs import Params, Run
from cloud_agents.objectives.evaluation import evaluate
from cloud_agents.objectives.objective import Cache
from cloud_agents.objectives.scoring import RepeatCheck
from cloud_agents.objectives.tool_journal import ToolJournal
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.events import Events
from cloud_agents.training.modes import AsyncMode, SyncMode
from cloud_agents.training.pool_model import PoolModel
from cloud_agents.training.publisher import Publisher
from cloud_agents.training.reducer import Mean, mean_gradient
from cloud_agents.training.results import ResultReader
from cloud_agents.training.saver import Saver
from cloud_agents.work.rows import counted_tokens


class Trainer:
    """The trainer takes a run from the checkpoint that its saver has loaded to its last step."""

    def __init__(
        self, term: Term, run: Run, saver: Saver, scheduler: Scheduler, events: Events, cache: Cache
    ) -> None:
        self.term, self.saver, self.scheduler, self.events = term, saver, scheduler, events
        self.plan, self.state, self.weights = saver.plan, saver.state, saver.weights
        source = saver.fingerprint.source
        self.reader = ResultReader(self.plan.config, source, run, self.state, term, scheduler)
        teacher = source.teacher if run.teacher else None
        self.publisher = Publisher(self.plan, self.state, self.weights, term, scheduler, teacher)
        repeats = RepeatCheck(self.state.end_exactness) if self.state.step else None
        scoring = replace(
            self.plan.scoring,
            watch=partial(events.during, "scoring"),
            halt=term.halt,
            save=saver.save_if_possible,
            repeats=repeats,
            journal=ToolJournal(cache.read, cache.write, self.state.end_exactness, self.state.step),
        )
        self.objective = self.plan.objective(cache, scoring)

    def run(self) -> None:
        with self.saver.saving_on_error():
            mode, model = self._mode(), self._model(self.publisher.publish())
            while True:
                if self.plan.is_evaluation_due(self.state):
                    self.evaluate(model)
                if self.saver.is_due():
                    with self.events.during("saving"):
                        self.saver.save()
                if self.plan.is_over(self.state):
                    return
                model = self.train_step(mode, model)

    def train_step(self, mode: SyncMode | AsyncMode, model: PoolModel) -> PoolModel:
        """Update the weights once. In `mode: local` that is a round of several steps."""
        self.events.begin("training")
        steps = self.plan.round_after(self.state.step)
        round, futures = mode.submit(steps, model)  # May first wait for answers or references.
        outputs = map(self.reader.read, futures)  # Waits for the agents.
        mean = mean_gradient(round, outputs, self.objective.loss, into=self.reader.tree.buffer())
        with self.saver.all_or_nothing():
            self.weights.step(mean)  # Clips, then applies.
            self._count(mean)
            self.events.stepped(mean, self.objective, self.reader.take_shares())
        return self._model(self.publisher.publish())

    def evaluate(self, model: PoolModel) -> None:
        self.events.begin("evaluating")
        found = evaluate(self.objective, model, self.state.step)
        self.reader.take_shares()  # They are no part of the next step.
        self.events.evaluated(found)
        self.state.note_evaluation(found.loss, found.scores, self.plan.config)

    def _count(self, mean: Mean) -> None:
        state, (steps, requests, _), rows = self.state, mean.round, mean.round.rows
        state.previous_step, state.step = state.step, steps[-1]
        state.examples += len(rows) // self.plan.config.objective_settings.rows_per_example
        state.tokens += counted_tokens(rows)
        applied = {(request.step, request.first) for request in requests}
        state.unapplied = [job for job in state.unapplied if job not in applied]

    def _mode(self) -> SyncMode | AsyncMode:
        if self.plan.config.mode == "async":
            return AsyncMode(self.plan, self.objective, self.state)
        previous = self.publisher.publish_previous()
        return SyncMode(self.plan, self.objective, self._model(previous) if previous else None)

    def _model(self, version: Params) -> PoolModel:
        return PoolModel(
            self.term, self.scheduler, self.reader, version, self.publisher.publish_fixed
        )
