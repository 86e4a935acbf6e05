"""The open attempts: writing their documents, hearing their answers, and giving up on them."""

import logging
from collections.abc import Sequence
from typing import Protocol

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.jobs import Job, Result, Seconds
from cloud_agents.scheduler.dispatch import Dispatch
from cloud_agents.scheduler.roster import Member, Note, Roster
from cloud_agents.scheduler.work import Attempt, Work

DEATHS_WORTH_A_WARNING = 3
STAGES = {"fetch", "compute", "send"}

log = logging.getLogger(__name__)


class Totals(Protocol):
    jobs_reissued: int
    bytes_down: int
    bytes_up: int


class Attempts:
    """Knows which agent has which job, and how long each takes."""

    def __init__(
        self, client: CouchDBClient, roster: Roster, job_timeout: float, totals: Totals, note: Note
    ) -> None:
        self._client, self._roster, self._job_timeout = client, roster, job_timeout
        self._totals, self._note = totals, note
        self._open: dict[str, Attempt] = {}

    def works(self) -> list[Work]:
        return [attempt.work for attempt in self._open.values()]

    def offer(self, wanted: Sequence[Work], now: float) -> list[Job]:
        """Offer the work to agents, and return the new attempts' documents, to be written."""
        jobs, busy = [], {attempt.agent for attempt in self._open.values()}
        due = next((work for work in wanted if not work.completed), None)
        self._roster.expect(writing=due is not None and due.job_type == "generation")
        offers = list(Dispatch(self._roster, self._open.values(), now).offers(wanted))
        for work, agent, only_to_time in offers:
            if unoffered := next((each for each in work.attempts if each.agent is None), None):
                unoffered.agent, unoffered.offered_at = agent, now
                self._client.offer_job(unoffered.id, agent)
            else:
                if work.issued and not work.barred and not only_to_time:
                    self._totals.jobs_reissued += 1
                    self._note("reissued", agent=agent, job=work.key)
                jobs.append(job := work.next_job(agent))
                work.attempts.append(attempt := Attempt(job.id, work, agent, now))
                self._open[job.id] = attempt
            if agent and agent not in busy:
                member = self._roster.members[agent]
                member.free_since = member.progressed = now
        return jobs

    def hear(self, job: Job, at: float) -> tuple[Work, Result] | None:
        """Take in a change of a job's document. If it ends an attempt, return how it ended."""
        if not (attempt := self._open.get(job.id)) or job.agent is None:
            return None
        member = self._roster.member(job.agent, at)
        member.progressed, member.stalled = at, False
        if attempt.agent is None:
            member.free_since = at
        attempt.agent, attempt.running = job.agent, True
        if job.status == "running":
            return None
        work, result = attempt.work, job.result or Result(error="the agent gave no result")
        self._close(attempt)
        seconds, member.free_since = at - member.free_since, at
        if job.status == "failed" or result.error is not None:
            return work, result.replace(error=result.error or "no reason")
        if seconds > 0:
            paces = member.writing_paces if work.job_type == "generation" else member.pass_paces
            paces.append(seconds / work.cost)
        member.transfer_seconds = min(seconds, result.seconds.fetch + result.seconds.send)
        if work.is_done:
            _explain_lateness(member, result.seconds)
        self._totals.bytes_down += result.bytes_down
        self._totals.bytes_up += work.result_bytes
        self._note("job", agent=job.agent, **result.seconds.model_dump(include=STAGES))
        return work, result

    def patrol(self, wanted: Sequence[Work]) -> None:
        """Give up on the attempts of agents that are gone, that missed the offer or that hang."""
        for attempt in list(self._open.values()):
            if attempt.agent is None:
                continue
            if self._roster.is_gone(attempt.agent):
                self.cancel(attempt)
                _count_death(attempt)
                continue
            if self._roster.has_missed(attempt.agent, attempt.offered_at):
                self.cancel(attempt)
                continue
            member = self._roster.members[attempt.agent]
            quiet = self._roster.liveness.watched_since(member.progressed)
            if quiet > self._job_timeout and not member.stalled:
                log.warning(
                    "Agent %s has made no progress for %.0f s, so its job goes to any other. "
                    "If it is only slow, raise job_timeout.",
                    member.id,
                    quiet,
                )
                member.stalled = True
            # It may only be slow, so each attempt at wanted work gets twice the time of the last.
            is_overdue = quiet > self._job_timeout * 2 ** (attempt.work.timeouts + 1)
            if member.stalled and (is_overdue or attempt.work not in wanted):
                attempt.work.timeouts += is_overdue
                self.cancel(attempt)

    def withdraw(self, work: Work) -> None:
        """Cancel the attempts that still wait. One that its agent is at tells us its speed."""
        first_of = {each.agent: each for each in reversed(self._open.values()) if each.agent}
        for attempt in list(work.attempts):
            if not (attempt.running or first_of.get(attempt.agent or "") is attempt):
                self.cancel(attempt)

    def cancel(self, attempt: Attempt) -> None:
        self._close(attempt)
        self._client.cancel_job(attempt.id)

    def _close(self, attempt: Attempt) -> None:
        del self._open[attempt.id]
        attempt.work.attempts.remove(attempt)


def _explain_lateness(member: Member, seconds: Seconds) -> None:
    """Say once why an agent gets few jobs, if its link made it later than another's copy."""
    if not member.is_known_as_slow and member.transfer_seconds > max(seconds.compute, 1.0):
        member.is_known_as_slow = True
        log.warning(
            "Agent %s needs %.2g s for a job's transfers and %.2g s to compute it, so it gets "
            "few jobs. compression=int8 or longer jobs would make more of it.",
            member.id,
            member.transfer_seconds,
            seconds.compute,
        )


def _count_death(attempt: Attempt) -> None:
    """Count a death and warn of many. It uses up no tries, since preemption looks the same."""
    attempt.work.deaths += attempt.running
    if attempt.running and attempt.work.deaths % DEATHS_WORTH_A_WARNING == 0:
        log.warning(
            "%d agents have died at %s. If the system ends them for lack of memory, "
            "halve batch_size and double gradient_accumulation_steps.",
            attempt.work.deaths,
            attempt.work.key,
        )
