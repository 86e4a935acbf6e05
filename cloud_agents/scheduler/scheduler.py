"""Getting work done by agents that come and go. Every failure has one remedy: another attempt."""

import logging
from collections.abc import Callable, Sequence

from cloud_agents.checkpoints.state import RunState
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import BadResultError, DivergedError, JobFailedError, MissingError
from cloud_agents.jobs import Job, Result
from cloud_agents.scheduler.dispatch import Dispatch
from cloud_agents.scheduler.roster import Note, Roster
from cloud_agents.scheduler.work import Attempt, Work
from cloud_agents.training.feeds import Answer, Feeds, Look
from cloud_agents.transport.vectors import size_of

MAX_ERRORS = 3
# An event ends the wait at once. This only bounds how late a straggler or a halt is noticed.
PATROL_SECONDS = 0.25
STAGES = {"fetch", "compute", "send"}

log = logging.getLogger(__name__)


class Scheduler:
    """`on_round` is called after each round of events, for whatever else watches the agents."""

    def __init__(
        self,
        client: CouchDBClient,
        job_timeout: float,
        state: RunState,
        on_round: Callable[[Roster], None],
        note: Note,
    ) -> None:
        self.roster = Roster(client.database, client.term.lease_seconds, note)
        self._note = note
        self._state = state
        self._client = client
        self._job_timeout = job_timeout
        self._on_round = on_round
        self._feeds = Feeds(client)
        self._wanted: list[Work] = []
        self._open: dict[str, Attempt] = {}

    def post(self, works: Sequence[Work]) -> None:
        self._wanted += works

    def settle(self, work: Work, check: Callable[[Job], object]) -> Job | None:
        """The first result that passes `check`. None only if all the agents are barred from it."""
        wait = 0.0
        while True:
            self._advance(wait)
            wait = 0.0 if work.completed else PATROL_SECONDS
            if work.completed:
                job = work.completed.popleft()
                if self._passes(work, job, check):
                    self._accept(work, job)
                    return job
            elif work.barred and all(m.id in work.barred for m in self.roster.available()):
                self.withdraw(work)
                return None

    def answered(self) -> list[Work]:
        """The work that has a result, checked or not, after a short wait for any."""
        self._advance(0.0 if any(work.completed for work in self._wanted) else PATROL_SECONDS)
        return [work for work in self._wanted if work.completed]

    def withdraw(self, work: Work) -> None:
        """A copy that is running may finish. It is harmless, and it tells us its agent's speed."""
        self._wanted.remove(work)
        for attempt in list(work.attempts):
            if not attempt.running:
                self._cancel(attempt)

    def unanswered(self) -> list[Work]:
        """Safe to ask from any thread."""
        return [work for work in list(self._wanted) if not work.completed]

    def areas_in_use(self) -> set[str]:
        works = [*self._wanted, *(attempt.work for attempt in self._open.values())]
        return {work.params.weights.area for work in works}

    def _passes(self, work: Work, job: Job, check: Callable[[Job], object]) -> bool:
        if job.agent in work.barred or not self.roster.trusts(job.agent):
            return False
        try:
            check(job)
        except (BadResultError, MissingError) as error:
            self._fail(work, str(job.agent), str(error), diverged=isinstance(error, DivergedError))
            return False
        return True

    def _accept(self, work: Work, job: Job) -> None:
        self.withdraw(work)
        if member := self.roster.members.get(str(job.agent)):
            member.strikes = 0
            member.tokens += work.params.tokens
        for agent in sorted(work.failed_by - {job.agent}):
            self.roster.strike(agent)
        work.failed_by.clear()

    def _fail(self, work: Work, agent: str, text: str, *, diverged: bool = False) -> None:
        """Count a real error. A death or a lapse is not one."""
        self._require_inputs(work)
        self._note("failed", agent=agent, job=work.key, text=text)
        work.errors += 1
        work.failed_at = self._client.clock.now()
        work.failed_by.add(agent)
        if work.errors < MAX_ERRORS:
            log.warning("%s runs again. On %s: %s", work.key, agent, text)
        elif diverged:
            raise JobFailedError(
                f"training diverged at step {work.params.step}: {text}, on {MAX_ERRORS} tries. "
                "Start again in another output_dir, with a lower learning_rate."
            )
        else:
            raise JobFailedError(f"{work.key} failed {MAX_ERRORS} times, last on {agent}: {text}")

    def _advance(self, timeout: float) -> None:
        for event in self._feeds.events(timeout):
            if isinstance(event, Look):
                self.roster.hear(event.heartbeats, event.at)
            else:
                self._answer(event)
        self._client.patience.halt.check()
        self._patrol()
        self._on_round(self.roster)
        self._dispatch()

    def _answer(self, event: Answer) -> None:
        job = event.job
        if not (attempt := self._open.get(job.id)) or job.agent is None:
            return
        member = self.roster.member(job.agent, event.at)
        member.progressed, member.stalled = event.at, False
        if attempt.agent is None:
            member.free_since = event.at
        attempt.agent, attempt.running = job.agent, True
        if job.status == "running":
            return
        work, result = attempt.work, job.result or Result(error="the agent gave no result")
        self._close(attempt)
        seconds, member.free_since = event.at - member.free_since, event.at
        if job.status == "completed" and result.error is None:
            if seconds > 0:
                member.paces.append(seconds / work.cost)
            self._state.bytes_down += result.bytes_down
            self._state.bytes_up += size_of(result.gradient) if result.gradient else 0
            work.completed.append(job)
            self._note("job", agent=job.agent, **result.seconds.model_dump(include=STAGES))
        elif work in self._wanted and not work.completed and self.roster.trusts(job.agent):
            self._fail(work, job.agent, result.error or "no reason", diverged=result.diverged)

    def _patrol(self) -> None:
        for attempt in list(self._open.values()):
            if attempt.agent is None:
                continue
            if self.roster.is_gone(attempt.agent):
                self._cancel(attempt)
                self._note_death(attempt)
                continue
            member = self.roster.members[attempt.agent]
            quiet = (self.roster.watched or 0) - member.progressed
            if quiet > self._job_timeout and not member.stalled:
                log.warning("Agent %s has made no progress for %.0f s.", member.id, quiet)
                member.stalled = True
            # While its work is wanted a stalled attempt stays open, since it may only be slow.
            if member.stalled and attempt.work not in self._wanted:
                self._cancel(attempt)

    def _note_death(self, attempt: Attempt) -> None:
        """It uses up no tries, since preemption looks the same. But the job may be the cause."""
        attempt.work.deaths += attempt.running
        if attempt.running and attempt.work.deaths % MAX_ERRORS == 0:
            log.warning(
                "%d agents have died at %s. If the system ends them for lack of memory, "
                "halve batch_size and double gradient_accumulation_steps.",
                attempt.work.deaths,
                attempt.work.key,
            )

    def _dispatch(self) -> None:
        now, jobs = self._client.clock.now(), []
        busy = {attempt.agent for attempt in self._open.values()}
        for offer in list(Dispatch(self.roster, self._open.values(), now).offers(self._wanted)):
            work, agent = offer.work, offer.agent
            if unoffered := next((each for each in work.attempts if each.agent is None), None):
                unoffered.agent = agent
                self._client.offer_job(unoffered.id, agent)
            else:
                if work.issued and not work.barred and not offer.only_to_time:
                    self._state.jobs_reissued += 1
                    self._note("reissued", agent=agent, job=work.key)
                jobs.append(job := work.next_job(agent))
                work.attempts.append(attempt := Attempt(job.id, work, agent))
                self._open[job.id] = attempt
            if agent and agent not in busy:
                member = self.roster.members[agent]
                member.free_since = member.progressed = now
        if jobs:
            self._client.create_job(*jobs)

    def _cancel(self, attempt: Attempt) -> None:
        self._close(attempt)
        self._client.cancel_job(attempt.id)

    def _close(self, attempt: Attempt) -> None:
        del self._open[attempt.id]
        attempt.work.attempts.remove(attempt)

    def _require_inputs(self, work: Work) -> None:
        """If the store has lost our tensors, the job's failure is nobody's fault."""
        area = work.params.weights.area
        if area not in self._client.tensors.areas(area):
            raise MissingError(f"the tensor store has lost {area}")
