"""From a round's shares to work for the agents, and from that to checked results."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch

from cloud_agents.checkpoints.state import RunState
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.engine.batch import counted_tokens, pack
from cloud_agents.engine.replica import Replica
from cloud_agents.jobs import Job, JobType, Outcome, Params, Seconds
from cloud_agents.scheduler.audit import Auditor
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.scheduler.work import Work
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.inputs import Inputs
from cloud_agents.training.plan import JobSpec
from cloud_agents.training.reducer import (
    Gradient,
    checked_outcome,
    fetch_gradient,
    require_run_settings,
)
from cloud_agents.transport.follower import Follower

COORDINATOR = "coordinator"
EVALUATION_COST = 0.4  # of training on the same tokens


class Workshop:
    def __init__(
        self, client: CouchDBClient, queue: Scheduler, inputs: Inputs, state: RunState
    ) -> None:
        self._client, self._queue, self._inputs = client, queue, inputs
        self._auditor = Auditor(inputs.config, client.clock, queue.roster, state)
        # Results wait in the store and pass through here one at a time, however many there are.
        self._buffer = Flat(inputs.source.layout)

    def post(
        self, shares: Sequence[JobSpec], version: Params, job_type: JobType = "gradient_computation"
    ) -> list[Work]:
        making = [partial(self._work, share, version, job_type) for share in shares]
        works: list[Work] = self._client.clock.side_by_side(making)
        self._queue.post(works)
        return works

    def collect(self, work: Work) -> Gradient:
        first = self._gradient(work, self._buffer)
        return self._auditor.review(work, first, partial(self._again, work))

    def evaluations(self, shares: Sequence[JobSpec], version: Params) -> Iterator[Outcome]:
        for work in self.post(shares, version, "evaluation"):
            if job := self._queue.settle(work, partial(checked_outcome, work)):
                yield checked_outcome(work, job)

    def _work(self, share: JobSpec, version: Params, job_type: JobType) -> Work:
        training, rows = job_type == "gradient_computation", share.rows
        key = f"step-{share.step:07}-{'job' if training else 'test'}-{share.number:04}"
        params = version.but(
            step=share.step,
            batch=self._client.tensors.put(version.weights.area, key, pack(share.hands)),
            batch_size=self._inputs.config.batch_size,
            seed=share.seed,
            tokens=counted_tokens(rows),
        )
        cost = sum(len(row.tokens) for row in rows) * (1 if training else EVALUATION_COST)
        return Work(key, job_type, params, share, cost)

    def _gradient(self, work: Work, into: Flat) -> Gradient:
        def check(job: Job) -> None:
            require_run_settings(work, job, self._inputs.config)
            fetch_gradient(self._client, work, job, into)

        if (job := self._queue.settle(work, check)) and job.result:
            outcome = checked_outcome(work, job)
            return Gradient(work.share, str(job.agent), outcome, into, job.result.seconds)
        # An audit has run out of agents to ask.
        referee, follower = self._referee
        follower.reach(work.params, self._client.tensors, self._client.get_version)
        outcome = self._inputs.compute(referee, work.share)
        into.values.copy_(referee.gradients.values)
        return Gradient(work.share, COORDINATOR, outcome, into, Seconds())

    def _again(self, work: Work) -> Gradient:
        self._queue.post([work])
        return self._gradient(work, Flat(self._buffer.layout))

    @cached_property
    def _referee(self) -> tuple[Replica, Follower]:
        replica = self._inputs.replica(torch.device("cpu"), self._inputs.config.agent_threads or 1)
        return replica, Follower(replica.weights)
