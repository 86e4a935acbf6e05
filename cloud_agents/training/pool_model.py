"""A published version of the weights, which the pool's agents compute with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cloud_agents.checkpoints.term import Term
from cloud_agents.jobs import Params
from cloud_agents.scheduler.future import Future
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.results import ResultReader
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import pack


@dataclass(frozen=True)
class PoolModel:
    """A pool model hands requests to the scheduler, with their rows stored beside its weights."""

    term: Term
    scheduler: Scheduler
    reader: ResultReader
    version: Params
    publish_reference: Callable[[], Params]

    def submit(self, requests: Sequence[Request], after: Future | None = None) -> list[Future]:
        is_initial = any(KINDS[request.job_type].uses_initial_weights for request in requests)
        version = self.publish_reference() if is_initial else self.version
        stores = [partial(self._store, request, version) for request in requests]
        return self.scheduler.submit(requests, self.term.clock.side_by_side(stores), after)

    def run(self, *requests: Request) -> list[Output]:
        return list(map(self.reader.read, self.submit(requests)))

    def _store(self, request: Request, version: Params) -> Params:
        place = version.weights.area, request.key(request.root)
        return version.replace(
            step=request.step,
            batch=self.term.client.tensors.put(*place, pack(request.leaves)),
            batch_size=request.batch_size,
            sampling=request.sampling,
        )
