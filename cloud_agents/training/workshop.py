"""From a batch's shares to their checked results, in job order whoever finished first."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch

from cloud_agents.checkpoints.state import RunState
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.jobs import JobType, Outcome, Params
from cloud_agents.model.batch import counted_tokens, pack
from cloud_agents.model.replica import Replica
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.auditor import Auditor
from cloud_agents.training.inputs import Inputs
from cloud_agents.training.plan import Share
from cloud_agents.training.queue import JobQueue
from cloud_agents.training.results import Gradient, checked_outcome, fetch_gradient
from cloud_agents.training.work import Work

COORDINATOR = "coordinator"
EVALUATION_COST = 0.4  # of training on the same tokens


class Workshop:
    def __init__(
        self, client: CouchDBClient, queue: JobQueue, inputs: Inputs, weights: Flat, state: RunState
    ) -> None:
        self._client, self._queue, self._inputs, self._weights = client, queue, inputs, weights
        self._auditor = Auditor(inputs.config.audit_fraction, client.clock, queue.roster, state)
        # Results wait in the store and pass through here one at a time, however many there are.
        self._buffer = Flat(weights.layout)

    def gradients(self, shares: Sequence[Share], version: Params) -> Iterator[Gradient]:
        works = self._works("gradient_computation", shares, version)
        self._queue.post(works)
        for work, share in zip(works, shares, strict=True):
            first = self._gradient(work, share, self._buffer)
            yield self._auditor.review(work, first, partial(self._again, work, share))

    def evaluations(self, shares: Sequence[Share], version: Params) -> Iterator[Outcome]:
        works = self._works("evaluation", shares, version)
        self._queue.post(works)
        for work in works:
            if job := self._queue.settle(work, partial(checked_outcome, work)):
                yield checked_outcome(work, job)

    def _works(self, job_type: JobType, shares: Sequence[Share], version: Params) -> list[Work]:
        training = job_type == "gradient_computation"
        step, noun = (version.version + 1, "job") if training else (version.version, "test")
        works = []
        for index, (rows, seed) in enumerate(shares):
            key = f"step-{step:07}-{noun}-{index:04}"
            params = version.but(
                batch=self._client.tensors.put(version.weights.area, key, pack(rows)),
                batch_size=self._inputs.config.batch_size,
                seed=seed,
                tokens=counted_tokens(rows),
            )
            cost = sum(len(row.tokens) for row in rows) * (1 if training else EVALUATION_COST)
            works.append(Work(key, job_type, params, cost))
        return works

    def _gradient(self, work: Work, share: Share, into: Flat) -> Gradient:
        if job := self._queue.settle(work, partial(fetch_gradient, self._client, work, into=into)):
            return Gradient(str(job.agent), checked_outcome(work, job), into)
        # An audit has run out of agents to ask.
        self._referee.weights.values.copy_(self._weights.values)
        outcome = self._referee.compute(share.rows, work.params.batch_size, share.seed, train=True)
        into.values.copy_(self._referee.gradients.values)
        return Gradient(COORDINATOR, outcome, into)

    def _again(self, work: Work, share: Share) -> Gradient:
        self._queue.post([work])
        return self._gradient(work, share, Flat(self._weights.layout))

    @cached_property
    def _referee(self) -> Replica:
        return self._inputs.replica(torch.device("cpu"), self._inputs.config.agent_threads or 1)
