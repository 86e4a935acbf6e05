"""Putting each version of the weights where the agents find it, in full or as a delta."""

from functools import cached_property

from cloud_agents.checkpoints.state import RunState
from cloud_agents.checkpoints.term import Term
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import DiskError
from cloud_agents.jobs import Manifest, Params, Update
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.areas import Areas
from cloud_agents.training.plan import Plan
from cloud_agents.training.teacher import FOLDER
from cloud_agents.training.weights import MasterWeights
from cloud_agents.transport.vectors import hash_of, publish, publish_weights
from cloud_agents.work.kinds import Weights


class Publisher:
    """Each area begins with a full state, so that a job needs nothing from outside its own."""

    def __init__(
        self,
        plan: Plan,
        state: RunState,
        weights: MasterWeights,
        term: Term,
        scheduler: Scheduler,
        teacher: ModelSource | None,
    ) -> None:
        self.areas = Areas(term, plan.config, len(weights.masters), scheduler.areas_in_use)
        self._plan, self._state, self._weights, self._client = plan, state, weights, term.client
        self._last: Params | None = None
        self._teacher, self._fixed = teacher, dict[Weights, Params]()

    def publish(self) -> Params:
        """Publish the newest version. The last is the masters, which are also what is exported."""
        weights, step, last = self._weights, self._state.step, self._last
        if self._plan.is_over(self._state):
            return self._store(step, weights.masters, self.areas.for_version(alone=True))
        area = self.areas.for_version()
        if last is None or weights.delta is None:
            return self._store(step, weights.current, area)
        code, length, codec = weights.delta.buffer.data, len(weights.current), weights.delta.codec
        delta = publish(self._client.tensors, area, f"delta-{step:09}", code, length, codec)
        update = Update(base=last.version, delta=delta, hash=hash_of(weights.current))
        full = last.weights if area == last.weights.area else weights.current
        return self._store(step, full, area, update)

    def publish_previous(self) -> Params | None:
        """Publish the version that a resumed run's first round starts from, if rounds overlap."""
        state, previous = self._state, self._weights.previous
        if previous is None or not state.step:
            return None
        return self._store(state.previous_step, previous, self.areas.for_version())

    def publish_fixed(self, which: Weights) -> Params:
        """Publish the weights before the first step or the teacher's, once in each area."""
        assert self._last
        area = self._last.weights.area
        if which == "initial" and self._last.version == 0:
            return self._last
        if which not in self._fixed or self._fixed[which].weights.area != area:
            weights = self._weights.initial() if which == "initial" else self._teachers
            stored = publish_weights(self._client.tensors, area, which, weights)
            self._fixed[which] = Params(version=0, weights=stored)
        return self._fixed[which]

    @cached_property
    def _teachers(self) -> Flat:
        if self._teacher is None:
            raise DiskError(
                f"a file in {self._plan.config.output_dir / FOLDER} has been removed or damaged. "
                "Run the same command again, and the teacher makes it anew."
            )
        return self._teacher.initial_weights()

    def _store(
        self, version: int, weights: Flat | Manifest, area: str, update: Update | None = None
    ) -> Params:
        goes_on = not self._plan.is_over(self._state)
        self._last = self._client.store_model_state(
            version, weights, area, update, with_next_jobs=goes_on
        )
        return self._last
