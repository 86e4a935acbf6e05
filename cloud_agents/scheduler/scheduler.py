"""Getting work done by agents that come and go. Every failure has one remedy: another attempt."""

import logging
import math
import queue
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cloud_agents.config import Settings
from cloud_agents.couchdb_client import ANY_AGENT, CouchDBClient
from cloud_agents.errors import DivergedError, JobFailedError
from cloud_agents.jobs import Heartbeat, Job, Params
from cloud_agents.pool.documents import BEGINNING, Where
from cloud_agents.scheduler.attempts import Attempts
from cloud_agents.scheduler.dispatch import Dispatch
from cloud_agents.scheduler.forecast import cover
from cloud_agents.scheduler.future import Future
from cloud_agents.scheduler.roster import LOOKS_PER_LEASE, Note, Roster
from cloud_agents.system.clock import Clock, Halt, wait_for
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Request
from cloud_agents.work.tree import contains, level_of

MAX_ERRORS = 3
# An event ends the wait at once. This only bounds how late a straggler or a halt is noticed.
PATROL_SECONDS = 0.25
FEED_SECONDS = 5.0
ANSWERS: Where = {"status": ["running", "completed", "failed"], "job_type": list(KINDS)}

log = logging.getLogger(__name__)


class Scheduler:
    """The scheduler has a thread of its own, and goes on while the loop downloads, steps or saves.

    The loop and the two feeds send that thread calls, which it makes in order.
    """

    def __init__(
        self, client: CouchDBClient, clock: Clock, halt: Halt, config: Settings, note: Note
    ) -> None:
        self._client, self._clock, self._halt = client, clock, halt
        self._config, self._note = config, note
        self.roster = Roster(client.database, config.lease_seconds, note)
        self.attempts = Attempts(client, self.roster, config.job_timeout, note)
        self._calls, self._wake_ups = clock.inbox(), clock.inbox()
        self._pending: list[Future] = []
        self._unclosed: list[Future] = []

    # What the loop calls

    def start(self, watch: Callable[[Roster], None]) -> None:
        """Start the threads. `watch` gets the roster while there is work."""
        run: Callable[[], None] = partial(self._run, watch)
        threads = {"scheduler": run, "agents": self._feed_agents, "jobs": self._feed_jobs}
        for name, body in threads.items():
            self._clock.spawn(name, self._halt.guard(body, wakes=self._wake_ups))

    def submit(
        self, requests: Sequence[Request], params: Sequence[Params], after: Future | None = None
    ) -> list[Future]:
        """Have requests done. One that comes `after` a future of its name numbers its jobs on."""
        futures = [
            Future(
                request,
                own,
                request.root,
                level_of(request.root, self._config.jobs),
                self.wait,
                issued=after.issued if after else Counter(),
            )
            for request, own in zip(requests, params, strict=True)
        ]
        self._unclosed += futures
        self._calls.put(partial(self._pending.extend, futures))
        return futures

    def wait(self, *futures: Future) -> None:
        """Wait until one of them is done."""
        while not any(future.done() for future in futures):
            wait_for(self._wake_ups, self._halt.check)
            self._halt.check()

    def reject(self, future: Future, job: Job, error: Exception) -> Future:
        """Have a job's node done again, since its result has failed a check."""
        again = replace(future, node=job.params.node, completed={}, jobs=None)
        diverged = isinstance(error, DivergedError)
        self._calls.put(partial(self._fail, again, job, str(error), diverged=diverged))
        self._calls.put(partial(self._pending.append, again))
        return again

    def audit(self, future: Future, node: range, barred: frozenset[str]) -> Future:
        """Have a node done once more, as one job, by anyone but these agents."""
        again = replace(future, node=node, barred=barred, completed={}, jobs=None)
        self._calls.put(partial(self._pending.append, again))
        return again

    def close(self, future: Future, counted: Sequence[Job] = ()) -> None:
        """Be done with a request, of whose jobs these have counted."""
        self._unclosed.remove(future)
        self._calls.put(partial(self.roster.credit, counted, future.failed_by))

    def areas_in_use(self) -> set[str]:
        """Return the areas that an unclosed request or an open attempt names."""
        futures = [*self._unclosed, *(attempt.future for attempt in self.attempts.all())]
        return {future.params.weights.area for future in futures}

    # The scheduler's own thread

    def _run(self, watch: Callable[[Roster], None]) -> None:
        while True:
            try:
                self._calls.get(timeout=PATROL_SECONDS)()
            except queue.Empty:  # A version's document waits no longer for the next jobs.
                self._client.create_job()
            with suppress(queue.Empty):
                while True:
                    self._calls.get(timeout=0)()
            self._halt.check()
            self.attempts.expire()
            for future in list(self._pending):
                self._resolve(future)
            if self._pending:
                watch(self.roster)
                now, eager = self._clock.now(), self._config.mode == "async"
                dispatch = Dispatch(self.roster, self.attempts.live(), now, eager=eager)
                if offers := list(dispatch.offers(self._pending)):
                    self.attempts.write(offers, now)

    def _update(self, job: Job, at: float) -> None:
        if not (ended := self.attempts.update(job, at)) or ended[0].future.done():
            return
        attempt, result = ended
        if result.error is None:
            attempt.future.completed.setdefault(attempt.node, job)
        else:
            self._fail(attempt.future, job, result.error, diverged=result.diverged)

    def _resolve(self, future: Future) -> None:
        """End its wait if jobs that may count cover its node, or nobody is left who may do it."""
        completed = future.completed = {
            node: job
            for node, job in future.completed.items()
            if job.agent not in future.barred and self.roster.trusts(job.agent)
        }
        parts = cover(future)
        if all(part.end < math.inf for part in parts):
            future.jobs = {part.node: completed[part.node] for part in parts}
        elif future.barred and all(each.id in future.barred for each in self.roster.available()):
            future.jobs = {}
        if future.done():
            self._wake_ups.put(None)
            self._pending.remove(future)
            self.attempts.withdraw(future, self._clock.now())

    def _fail(self, future: Future, job: Job, text: str, *, diverged: bool) -> None:
        """Count a real error. A death, a lapse or the loss of our own tensors is not one."""
        agent, node, area = str(job.agent), job.params.node, future.params.weights.area
        if not self.roster.trusts(agent):
            return
        self._client.tensors.require_area(area)
        self._note("failed", agent=agent, job=job.key, text=text)
        if future.barred:  # It has a good result already, and this was only an audit.
            log.warning("%s cannot be audited on %s: %s", job.key, agent, text)
            future.barred |= {agent}
            return
        future.failed_at = self._clock.now()
        future.failed_by.add(agent)
        others = (each.node for each in self.attempts.live() if each.future is future)
        if not any(contains(other, node) for other in others):  # A spare copy costs no try.
            future.errors.update(node)
        if max(future.errors[leaf] for leaf in node) < MAX_ERRORS:
            log.warning("%s runs again. On %s: %s", job.key, agent, text)
        elif diverged:
            other = "precision: bf16 or fp32, or else " if "fp16" in text else ""
            raise JobFailedError(
                f"training diverged at step {job.params.step}: {text}, on {MAX_ERRORS} tries. "
                f"Start again in another output_dir, with {other}a lower learning_rate."
            )
        else:
            raise JobFailedError(f"{job.key} failed {MAX_ERRORS} times, last on {agent}: {text}")

    # The two feeds

    def _feed_agents(self) -> None:
        """Pass on each look at the heartbeats. An empty one shows that we watched in vain."""
        client, since = self._client, BEGINNING
        wait = client.term.lease_seconds / LOOKS_PER_LEASE
        while not self._halt.reason:
            heartbeats, since = client.changes(Heartbeat, client.pool.name, since, wait, ANY_AGENT)
            self._calls.put(partial(self.roster.update, heartbeats, self._clock.now()))

    def _feed_jobs(self) -> None:
        client, since = self._client, BEGINNING
        while not self._halt.reason:
            jobs, since = client.changes(Job, client.database, since, FEED_SECONDS, ANSWERS)
            for job in jobs:
                self._calls.put(partial(self._update, job, self._clock.now()))
