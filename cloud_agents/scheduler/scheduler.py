"""Getting work done by agents that come and go. Every failure has one remedy: another attempt."""

import logging
import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from cloud_agents.couchdb_client import ANY_AGENT, CouchDBClient, version_id
from cloud_agents.errors import BadResultError, DivergedError, JobFailedError, MissingError
from cloud_agents.jobs import Heartbeat, Job, Params
from cloud_agents.pool.documents import BEGINNING, Where
from cloud_agents.scheduler.attempts import Attempts
from cloud_agents.scheduler.roster import LOOKS_PER_LEASE, Note, Roster
from cloud_agents.scheduler.work import Work
from cloud_agents.system.clock import Clock, Halt, wait_for

MAX_ERRORS = 3
# An event ends the wait at once. This only bounds how late a straggler or a halt is noticed.
PATROL_SECONDS = 0.25
FEED_SECONDS = 5.0
ANSWERS: Where = {
    "status": ["running", "completed", "failed"],
    "job_type": ["gradient_computation", "evaluation", "generation", "reference"],
}

T = TypeVar("T")
log = logging.getLogger(__name__)


class Scheduler:
    """The scheduler has a thread of its own, and goes on while the loop downloads, steps or saves.

    Only that thread changes anything here. The loop and the two feeds send it calls, which it
    makes in order. `has_area` says whether the tensor store still has an area, and `watch` gets
    the roster while there is work.
    """

    def __init__(
        self,
        client: CouchDBClient,
        clock: Clock,
        halt: Halt,
        roster: Roster,
        attempts: Attempts,
        note: Note,
        has_area: Callable[[str], bool],
        watch: Callable[[Roster], None],
    ) -> None:
        self.roster, self._attempts = roster, attempts
        self._client, self._clock, self._halt = client, clock, halt
        self._note, self._has_area, self._watch = note, has_area, watch
        self._calls, self._replies = clock.inbox(), clock.inbox()
        self._question: tuple[Callable[[], object], Callable[[], object]] | None = None
        self._wanted: list[Work] = []
        self._unwritten: list[Job] = []

    # What the loop calls

    def start(self) -> None:
        threads = {"scheduler": self._run, "agents": self._feed_agents, "jobs": self._feed_jobs}
        for name, body in threads.items():
            self._clock.spawn(name, self._halt.guard(body, wakes=self._replies))

    def announce(self, version: Params) -> None:
        """Have a version's document written, together with the next jobs if they come soon."""
        key = version_id(version.version)
        job = Job(id=key, key=key, job_type="model_update", status="completed", params=version)
        self._calls.put(lambda: self._unwritten.append(job))

    def submit(self, works: Sequence[Work]) -> None:
        self._calls.put(partial(self._wanted.extend, works))

    def resubmit(self, work: Work, barring: str) -> None:
        """Have work done once more, by anyone but that agent."""
        self._calls.put(partial(work.barred.add, barring))
        self.submit([work])

    def result_of(self, work: Work, check: Callable[[Job], T]) -> T | None:
        """Wait for an attempt that passes `check`, which runs in the caller's thread.

        It is None only if all the agents are barred from the work.
        """
        while job := self._ask(partial(_first_answer, work), partial(self._is_decided, work)):
            try:
                checked = check(job)
            except (BadResultError, MissingError) as error:
                self._calls.put(partial(self._reject, work, job, error))
            else:
                self._calls.put(partial(self._accept, work, job))
                return checked
        self.withdraw(work)
        return None

    def answered(self) -> list[Work]:
        """Return the work that has a result, checked or not, after a short wait for any."""

        def found() -> list[Work]:
            return [work for work in self._wanted if work.completed]

        deadline = self._clock.now() + PATROL_SECONDS
        return self._ask(found, lambda: found() or self._clock.now() > deadline)

    def withdraw(self, work: Work) -> None:
        self._calls.put(partial(self._withdraw, work))

    def set_aside(self, agent: str, reason: str) -> None:
        self._calls.put(partial(self.roster.set_aside, agent, reason))

    def areas_in_use(self) -> set[str]:
        """Return the areas that wanted work or an open attempt names."""
        return self._ask(
            lambda: {work.params.weights.area for work in (*self._wanted, *self._attempts.works())}
        )

    def flush(self) -> None:
        """Wait until every announced version has its document."""
        self._ask(self._write)

    def unanswered(self) -> list[Work]:
        """Return the work that lacks a result, as of a moment ago. Any thread may ask."""
        return [work for work in list(self._wanted) if not work.completed]

    def _ask(self, answer: Callable[[], T], when: Callable[[], object] = lambda: True) -> T:
        self._calls.put(partial(setattr, self, "_question", (when, answer)))
        reply: tuple[T] | None = wait_for(self._replies, self._halt.check)
        self._halt.check()
        assert reply
        return reply[0]

    # The scheduler's own thread

    def _run(self) -> None:
        while True:
            held_over = bool(self._unwritten)
            with suppress(queue.Empty):
                self._calls.get(timeout=PATROL_SECONDS)()
                held_over = False
                while True:
                    self._calls.get(timeout=0)()
            self._halt.check()
            self._attempts.patrol(self._wanted)
            if self._question and self._question[0]():
                answer, self._question = self._question[1], None
                self._replies.put((answer(),))
            if self._wanted:
                self._watch(self.roster)
            if (jobs := self._attempts.offer(self._wanted, self._clock.now())) or held_over:
                self._write(*jobs)

    def _write(self, *jobs: Job) -> None:
        if documents := [*self._unwritten, *jobs]:
            self._client.create_job(*documents)
            self._unwritten.clear()

    def _hear(self, job: Job, at: float) -> None:
        if not (ended := self._attempts.hear(job, at)):
            return
        work, result = ended
        if result.error is None:
            work.completed.append(job)
        elif work in self._wanted and not work.completed and self.roster.trusts(job.agent):
            self._fail(work, str(job.agent), result.error, diverged=result.diverged)

    def _is_decided(self, work: Work) -> bool:
        """Say whether the work has an answer that may count, or nobody left who may give one."""
        for job in list(work.completed):
            if job.agent in work.barred or not self.roster.trusts(job.agent):
                work.completed.remove(job)
        agents = {member.id for member in self.roster.available()}
        return bool(work.completed or (work.barred and agents <= work.barred))

    def _accept(self, work: Work, job: Job) -> None:
        work.completed.remove(job)
        work.is_done = True
        self._withdraw(work)
        if member := self.roster.members.get(str(job.agent)):
            member.strikes = 0
            member.tokens += work.params.tokens
        for agent in sorted(work.failed_by - {job.agent}):
            self.roster.strike(agent)
        work.failed_by.clear()

    def _reject(self, work: Work, job: Job, error: Exception) -> None:
        work.completed.remove(job)
        self._fail(work, str(job.agent), str(error), diverged=isinstance(error, DivergedError))

    def _withdraw(self, work: Work) -> None:
        self._wanted.remove(work)
        self._attempts.withdraw(work)

    def _fail(self, work: Work, agent: str, text: str, *, diverged: bool) -> None:
        """Count a real error. A death, a lapse or the loss of our own tensors is not one."""
        if not self._has_area(area := work.params.weights.area):
            raise MissingError(f"the tensor store has lost {area}")
        self._note("failed", agent=agent, job=work.key, text=text)
        if work.barred:  # It has a good result already, and this was only an audit.
            log.warning("%s cannot be audited on %s: %s", work.key, agent, text)
            work.barred.add(agent)
            return
        work.errors += 1
        work.failed_at = self._clock.now()
        work.failed_by.add(agent)
        if work.errors < MAX_ERRORS:
            log.warning("%s runs again. On %s: %s", work.key, agent, text)
        elif diverged:
            other = "precision: bf16 or fp32, or else " * ("fp16" in text)
            raise JobFailedError(
                f"training diverged at step {work.params.step}: {text}, on {MAX_ERRORS} tries. "
                f"Start again in another output_dir, with {other}a lower learning_rate."
            )
        else:
            raise JobFailedError(f"{work.key} failed {MAX_ERRORS} times, last on {agent}: {text}")

    # The two feeds

    def _feed_agents(self) -> None:
        """Pass on each look at the heartbeats. An empty one shows that we watched in vain."""
        client, since = self._client, BEGINNING
        wait = client.term.lease_seconds / LOOKS_PER_LEASE
        while not self._halt.reason:
            heartbeats, since = client.changes(Heartbeat, client.pool.name, since, wait, ANY_AGENT)
            self._calls.put(partial(self.roster.hear, heartbeats, self._clock.now()))

    def _feed_jobs(self) -> None:
        client, since = self._client, BEGINNING
        while not self._halt.reason:
            jobs, since = client.changes(Job, client.database, since, FEED_SECONDS, ANSWERS)
            for job in jobs:
                self._calls.put(partial(self._hear, job, self._clock.now()))


def _first_answer(work: Work) -> Job | None:
    return work.completed[0] if work.completed else None
