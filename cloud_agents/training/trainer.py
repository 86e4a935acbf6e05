"""The training loop of one term, and its step."""

from dataclasses import dataclass

from cloud_agents.checkpoints.state import RunState
from cloud_agents.engine.batch import counted_tokens
from cloud_agents.jobs import Params
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.evaluation import Evaluator
from cloud_agents.training.events import Events
from cloud_agents.training.modes import Mode
from cloud_agents.training.plan import Plan
from cloud_agents.training.reducer import Mean, Reducer
from cloud_agents.training.saver import Saver, Summary
from cloud_agents.training.weights import MasterWeights, Publisher


@dataclass
class Trainer:
    """The trainer takes a run from its last checkpoint to its end."""

    plan: Plan
    state: RunState
    mode: Mode
    scheduler: Scheduler
    reducer: Reducer
    weights: MasterWeights
    publisher: Publisher
    evaluator: Evaluator
    saver: Saver
    events: Events

    def run(self) -> Summary:
        with self.saver.saving_on_error():
            version = self.publisher.publish()
            while True:
                if self.evaluator.is_due():
                    self.evaluator.evaluate(version)
                if self.saver.is_due():
                    self.saver.save()
                if self.plan.is_over(self.state):
                    return self.saver.finish()
                version = self.train_step(version)

    def train_step(self, version: Params) -> Params:
        """Update the weights once. In `mode: local` that is a round of several steps."""
        steps = self.plan.round_after(self.state.step)
        self.events.phase("training")
        self.scheduler.submit(self.mode.jobs_for(steps, version))
        for result in self.mode.results(steps, version):  # In job order, whoever finished first.
            self.reducer.add(result)
        mean = self.reducer.mean_gradient(steps)
        with self.saver.all_or_nothing():
            self.weights.step(mean)  # Clips, then applies.
            self._count(mean)
            self.events.stepped(mean)
        return self.publisher.publish()

    def _count(self, mean: Mean) -> None:
        state = self.state
        state.previous_step, state.step = state.step, mean.steps[-1]
        state.examples += len(mean.rows) // self.plan.config.rows_of_an_example
        state.tokens += counted_tokens(mean.rows)
        for spec, _, outcome, _ in mean.results:
            state.note_result((spec.step, spec.number), outcome)
