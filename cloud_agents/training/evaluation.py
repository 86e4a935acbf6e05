"""When a run evaluates. The agents compute the loss on the held-out rows, and write the answers."""

from dataclasses import dataclass

from cloud_agents.checkpoints.state import RunState
from cloud_agents.jobs import Params
from cloud_agents.objectives.evaluation import evaluate
from cloud_agents.training.modes import Rounds


@dataclass
class Evaluator:
    """Evaluates before the first step, after the last, and every `eval_steps`."""

    rounds: Rounds
    state: RunState

    def is_due(self) -> bool:
        plan, state = self.rounds.plan, self.state
        if not len(plan.corpus.held_out) or state.evaluated_at == state.step:
            return False
        return state.step in (0, plan.steps) or state.has_passed(plan.config.eval_steps)

    def evaluate(self, version: Params) -> None:
        rounds, plan, state = self.rounds, self.rounds.plan, self.state
        found = evaluate(rounds.source, plan, plan.scoring, rounds.model_at(version), state.step)
        rounds.events.evaluated(state.step, found)
        state.note_evaluation(found.loss, found.scores, plan.config.early_stopping_threshold)
