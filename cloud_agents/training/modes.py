"""When a round's requests go out, which version they start from, and which of them count."""

from dataclasses import dataclass, field

from cloud_agents.checkpoints.state import RunState
from cloud_agents.objectives import Objective
from cloud_agents.scheduler.dispatch import DEPTH
from cloud_agents.scheduler.future import Future
from cloud_agents.training.plan import Plan, Round
from cloud_agents.training.pool_model import PoolModel
from cloud_agents.work.request import Request


@dataclass
class SyncMode:
    """A round is made of its own requests.

    With `overlap` each round starts one version back, and so is out before the one ahead of it is
    in. The delay is fixed, so no timing changes the result. A resumed run needs `previous`.
    """

    plan: Plan
    objective: Objective
    previous: PoolModel | None
    _ahead: tuple[Round, list[Future]] | None = None

    def submit(self, steps: range, model: PoolModel) -> tuple[Round, list[Future]]:
        """Have the agents compute a round, and return it. `model` is the newest version."""
        own = self._ahead or self._submit(steps, self.previous or model)
        if self.plan.config.overlaps_rounds and (later := self.plan.round_after(steps[-1])):
            self._ahead = self._submit(later, model)
        return own

    def _submit(self, steps: range, model: PoolModel) -> tuple[Round, list[Future]]:
        round = self.plan.round_of(steps, self.objective, model)
        return round, model.submit(round.requests)


@dataclass
class AsyncMode:
    """A step is made of whichever jobs end first. Each agent always has one more to go on with."""

    plan: Plan
    objective: Objective
    state: RunState
    _waiting: list[Request] | None = None
    _out: list[Future] = field(default_factory=list)

    def submit(self, steps: range, model: PoolModel) -> tuple[Round, list[Future]]:
        """Wait for enough jobs, and have one that comes back too stale computed again."""
        config, taken = self.plan.config, list[Future]()
        self.state.end_exactness("mode: async applies results in the order in which they come")
        while wanted := min(config.jobs, len(self.plan.batch(steps.start))) - len(taken):
            self._top_up(model)
            model.scheduler.wait(*self._out)
            for future in [each for each in self._out if each.done()][:wanted]:
                self._out.remove(future)
                if model.version.version - future.params.version > config.max_staleness:
                    self._out += model.submit([future.request], after=future)
                    model.scheduler.close(future)
                else:
                    taken.append(future)
        return Round(steps, [future.request for future in taken]), taken

    def _top_up(self, model: PoolModel) -> None:
        """Submit more jobs. Any more than these would, on average, come back too stale."""
        config, state = self.plan.config, self.state
        if self._waiting is None:
            self._waiting = [self._requests(step, model)[job] for step, job in state.unapplied]
        agents = max(1, len(model.scheduler.roster.available()))
        most = min(config.jobs * max(1, config.max_staleness), DEPTH * agents)
        room = max(0, most - len(self._out))
        while len(self._waiting) < room and state.submitted < self.plan.steps:
            requests = self._requests(state.submitted + 1, model)
            state.submitted += 1
            state.unapplied += [(request.step, request.first) for request in requests]
            self._waiting += requests
        self._out += model.submit(self._waiting[:room])
        del self._waiting[:room]

    def _requests(self, step: int, model: PoolModel) -> list[Request]:
        return list(self.plan.round_of(range(step, step + 1), self.objective, model).requests)
