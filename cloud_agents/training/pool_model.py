"""A published version of the weights, which the pool's agents compute with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cloud_agents.checkpoints.term import Term
from cloud_agents.jobs import Params
from cloud_agents.scheduler.future import Future
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.results import ResultReader
from cloud_agents.work.kinds import KINDS, Weights
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import pack


@dataclass(frozen=True)
class PoolModel:
    """A pool model hands requests to the scheduler, with their rows stored beside its weights.

    `publish` gives the weights of those kinds of job that do not use this version.
    """

    term: Term
    scheduler: Scheduler
    reader: ResultReader
    version: Params
    publish: Callable[[Weights], Params]

    def submit(self, requests: Sequence[Request], after: Future | None = None) -> list[Future]:
        wanted = (KINDS[request.job_type].weights for request in requests)
        versions = [self.version if each == "current" else self.publish(each) for each in wanted]
        stores = [partial(self._store, *each) for each in zip(requests, versions, strict=True)]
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
            top=request.top,
        )
