"""The loss on the held-out rows, computed by the agents."""

from cloud_agents.checkpoints.state import RunState
from cloud_agents.config import Settings
from cloud_agents.engine.local_steps import added
from cloud_agents.jobs import Params
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.events import Events
from cloud_agents.training.modes import JobBuilder
from cloud_agents.training.plan import Plan


class Evaluator:
    """Evaluates before the first step, after the last, and every `eval_steps`."""

    def __init__(
        self,
        config: Settings,
        plan: Plan,
        state: RunState,
        builder: JobBuilder,
        scheduler: Scheduler,
        events: Events,
    ) -> None:
        self._config, self._plan, self._state = config, plan, state
        self._builder, self._scheduler, self._events = builder, scheduler, events

    def is_due(self) -> bool:
        state = self._state
        if not len(self._plan.corpus.held_out) or state.evaluated_at == state.step:
            return False
        return state.step in (0, self._plan.steps) or state.has_passed(self._config.eval_steps)

    def evaluate(self, version: Params) -> None:
        self._events.phase("evaluating")
        specs = self._plan.evaluation_jobs(self._state.step)
        works = list(self._builder.build(specs, version, "evaluation"))
        self._scheduler.submit(works)
        outcomes = [self._scheduler.result_of(work, work.outcome_of) for work in works]
        loss = self._plan.objective.metrics(added(list(filter(None, outcomes))))["loss"]
        self._events.evaluated(self._state.step, loss)
        self._state.note_evaluation(loss, self._config.early_stopping_threshold)
