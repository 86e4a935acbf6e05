"""A run's documents and tensors, for programs: its agents, jobs, model states and gradients."""

from typing import TYPE_CHECKING, NamedTuple

from cloud_agents.config import Settings, load_settings
from cloud_agents.config.loader import ConfigSource
from cloud_agents.errors import MissingError
from cloud_agents.jobs import BEATS_PER_LEASE, Heartbeat, Job, Leader, Manifest, Params
from cloud_agents.pool.client import (
    ANY_AGENT,
    PRESENT,
    VERSION_PREFIX,
    PoolClient,
    version_id,
    version_job,
)
from cloud_agents.pool.liveness import Liveness
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.pool.standing import find_pool
from cloud_agents.transport.stores import open_store
from cloud_agents.transport.tensors import Tensors

if TYPE_CHECKING:  # Only a caller that wants tensors waits for torch.
    from torch import Tensor

    from cloud_agents.tensor_ops import Flat

__all__ = ["ANY_AGENT", "PRESENT", "VERSION_PREFIX", "CouchDBClient", "ModelState"]

READS_OF_A_MOVING_VERSION, PAUSE_SECONDS = 10, 0.1


class ModelState(NamedTuple):
    version: int
    weights: dict[str, "Tensor"]


class CouchDBClient(PoolClient):
    """`CouchDBClient()` finds its pool as the commands do, and follows whoever leads it.

    A client that is given a `term` stays with that term's databases.
    """

    def __init__(
        self,
        pool: Pool | ConfigSource = None,
        *,
        term: Leader | None = None,
        patience: RetryPolicy | None = None,
    ) -> None:
        if not isinstance(pool, Pool):
            pool = Pool.open(find_pool(load_settings(pool)))
        self._policy = patience or RetryPolicy(seconds=5)
        self._held: list[Job] = []
        super().__init__(pool, self._policy, term)

    def impatient(self) -> "CouchDBClient":
        at_once = RetryPolicy(self._clock, seconds=0)
        return CouchDBClient(self.pool, term=self._term, patience=at_once)

    @property
    def tensors(self) -> Tensors:
        return Tensors(self._retry(open_store, self.pool, self.term), self._policy)

    def get_active_agents(self) -> list[Heartbeat]:
        """Return the agents that beat while we watch. Clocks differ, so a date proves nothing."""
        (beats, since), leader = self.get_agents(), self.get_leader()
        lease = leader.lease_seconds if leader else Settings().lease_seconds
        self.knock()
        liveness, agents = Liveness(), dict[str, Heartbeat]()
        deadline = self._clock.now() + 2 * lease / BEATS_PER_LEASE
        while True:
            agents |= {beat.id: beat for beat in liveness.look(beats, self._clock.now(), lease)}
            active = [beat for beat in agents.values() if liveness.has_written(beat.id)]
            if len(active) == len(agents) or (left := deadline - self._clock.now()) <= 0:
                return active
            beats, since = self.changes(Heartbeat, self.pool.name, since, left, PRESENT)

    def create_job(self, *jobs: Job) -> None:
        super().create_job(*self._held, *jobs)
        self._held.clear()

    def store_model_state(
        self, version: int, weights: "Flat", area: str, *, with_next_jobs: bool = False
    ) -> Params:
        """Publish a version of the trained weights, as one `model_update` job for all agents."""
        params = Params(version=version, weights=self.store_weights(version, weights, area))
        self.announce_version(params)
        if not with_next_jobs:
            self.create_job()
        return params

    def store_weights(self, version: int, weights: "Flat", area: str) -> Manifest:
        return self.tensors.put(area, version_id(version), weights.values.numpy())

    def announce_version(self, params: Params) -> None:
        """Have the version's document go with the next `create_job`, which saves a round trip."""
        self._held.append(version_job(params))

    def get_latest_model_state(self) -> ModelState | None:
        """Return the newest published weights. They leave the store when their term ends."""
        for _ in range(READS_OF_A_MOVING_VERSION - 1):
            try:
                return self._latest_model_state()
            except MissingError:  # A step may have replaced them while we read.
                self._clock.sleep(PAUSE_SECONDS)
        return self._latest_model_state()

    def get_gradients(self, source: Job | str, into: "Flat | None" = None) -> dict[str, "Tensor"]:
        """Return the summed gradients of a completed job, given the job or its `gradient_id`."""
        from cloud_agents.transport.vectors import CodedVector

        job = self.get_job(source.rpartition(".")[2]) if isinstance(source, str) else source
        if job is None or job.result is None or job.result.gradient is None:
            raise MissingError(f"{job.id if job else source} has no gradients")
        into = self._buffer() if into is None else into
        CodedVector.fetch(self.tensors, job.result.gradient, len(into)).decode_into(into)
        return into.named

    def _latest_model_state(self) -> ModelState | None:
        from cloud_agents.transport.follower import Follower

        found = self._retry(self._documents.last, self.database, VERSION_PREFIX)
        if found is None:
            return None
        params, weights = Job.model_validate(found).params, self._buffer()
        Follower(weights).reach(params, self.tensors, self.get_version)
        return ModelState(params.version, weights.named)

    def _buffer(self) -> "Flat":
        from cloud_agents.tensor_ops import Flat

        return Flat(self.get_run().layout)
