"""An agent's work in one term. While one job computes, the next comes in and the last goes out."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn, TypeVar

from cloud_agents.agent.heartbeat import Heartbeater
from cloud_agents.agent.load import Brake
from cloud_agents.agent.worker import JobInputs, UnsentResult, Worker
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import (
    CloudAgentsError,
    DeposedError,
    DeviceLostError,
    DivergedError,
    LoginError,
    StoppedError,
)
from cloud_agents.jobs import MAX_TEXT, Job, Result
from cloud_agents.pool.documents import NOW, Where
from cloud_agents.system.clock import Clock, Halt, Inbox, wait_for

# Work ends a wait at once. This only bounds how late an idle agent notices a halt or a new term.
WAIT_SECONDS = 1.0
# After a job as short as this, the next one's claim is written together with its result.
# Nobody could watch it run, and a write takes the pool's machine about 20 ms of a core.
QUICK_SECONDS = 1.0
NOT_THE_JOBS_FAULT = (DeposedError, DeviceLostError, LoginError, StoppedError)

T = TypeVar("T")
log = logging.getLogger(__name__)


class _CancelledError(Exception):
    """The coordinator no longer wants the job, or another agent has it."""


@dataclass
class HeldJob:
    """This is a job on its way through the agent."""

    job: Job
    fetched: JobInputs = field(default_factory=JobInputs)
    cancelled: bool = False


class TermSession:
    """A session passes each job through four threads: intake, compute, upload and documents.

    `halt` ends them all, and must also end the waits of `client` and `worker`.
    """

    def __init__(
        self,
        heartbeater: Heartbeater,
        worker: Worker,
        client: CouchDBClient,
        clock: Clock,
        halt: Halt,
    ) -> None:
        self._heartbeater, self._worker, self._client = heartbeater, worker, client
        self._id, self._clock, self._halt = heartbeater.heartbeat.id, clock, halt
        self._held: dict[str, HeldJob] = {}
        self._to_compute, self._to_upload, self._to_write = (clock.inbox() for _ in range(3))

    @property
    def has_jobs(self) -> bool:
        return bool(self._held)

    def work(self, brake: Brake) -> NoReturn:
        # Nothing is offered to us before we say that we are ready, and a run's history is long.
        since = self._client.changes(Job, self._client.database, NOW, 0)[1]
        self._check()
        self._heartbeater.announce(state="ready", wants_base=None)
        self._start("intake", partial(self._take_in, since))
        self._start("upload", partial(self._make_calls, self._to_upload))
        self._start("documents", partial(self._make_calls, self._to_write))
        seconds = QUICK_SECONDS
        while True:
            held = wait_for(self._to_compute, self._check)
            self._check()
            began = self._clock.now()
            self._compute(held, brake, quick=seconds < QUICK_SECONDS)
            brake.is_computing = False
            seconds = self._clock.now() - began

    def _take_in(self, since: str) -> None:
        client = self._client
        offers: Where = {"status": ["pending", "cancelled"], "offered_to": [self._id, None]}
        # CouchDB's wait never ends while others keep it busy, unless something matches.
        versions: Where = {"job_type": ["model_update"]}
        while True:
            self._check()
            jobs, since = client.changes(
                Job, client.database, since, WAIT_SECONDS, offers, versions
            )
            if not jobs:
                self._heartbeater.look()
            for job in sorted(jobs, key=lambda job: job.sequence):
                known = self._held.get(job.id)
                if job.status == "cancelled" and known:
                    known.cancelled = True
                elif job.status == "pending" and not known:
                    self._held[job.id] = held = HeldJob(job)
                    if job.offered_to:
                        held.fetched = self._worker.fetch(job)
                    self._to_compute.put(held)

    def _compute(self, held: HeldJob, brake: Brake, *, quick: bool) -> None:
        def on_pass() -> None:
            self._worker.model.counter.advance()
            brake.before_pass()
            self._halt.check()
            if held.cancelled:
                raise _CancelledError

        job = held.job = held.job.taken_by(self._id, self._clock.date())
        if job.offered_to is None:
            self._claim(held)
        elif not quick:  # No other agent may take it, so we need not wait for the answer.
            self._to_write.put(partial(self._claim, held))
        found: UnsentResult | Result = Result()
        with suppress(_CancelledError):
            on_pass()
            found = self._attempt(job, partial(self._worker.compute, job, held.fetched, on_pass))
        computed = UnsentResult(found) if isinstance(found, Result) else found
        self._to_upload.put(partial(self._upload, held, computed))

    def _upload(self, held: HeldJob, computed: UnsentResult) -> None:
        result = computed.result
        try:
            if not held.cancelled:
                result = self._attempt(held.job, partial(self._worker.send, computed))
        finally:
            if computed.gradient:
                computed.gradient.buffer.release()
        self._to_write.put(partial(self._finish, held, result))

    def _claim(self, held: HeldJob) -> None:
        if not held.cancelled and (claimed := self._client.claim_job(held.job)):
            held.job = claimed
        else:
            held.cancelled = True

    def _finish(self, held: HeldJob, result: Result) -> None:
        if not held.cancelled:
            self._client.finish_job(held.job, result)
        del self._held[held.job.id]

    def _attempt(self, job: Job, stage: Callable[[], T]) -> T | Result:
        """Run a stage, and turn its failure into the job's result."""
        try:
            return stage()
        except (*NOT_THE_JOBS_FAULT, _CancelledError):
            raise
        except Exception as error:
            self._check()
            log.warning("%s failed: %s", job.id, describe(error))
            return Result(error=describe(error), diverged=isinstance(error, DivergedError))

    def _make_calls(self, calls: Inbox) -> None:
        while True:
            wait_for(calls, self._halt.check)()

    def _start(self, name: str, body: Callable[[], None]) -> None:
        self._clock.spawn(name, self._halt.guard(body, wakes=self._to_compute))

    def _check(self) -> None:
        self._halt.check()
        self._heartbeater.require_term(self._client.database)


def describe(error: Exception) -> str:
    kind = "" if isinstance(error, CloudAgentsError) else f"{type(error).__name__}: "
    return f"{kind}{error}"[:MAX_TEXT]
