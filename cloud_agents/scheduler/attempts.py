"""The open attempts: writing their documents, hearing their answers, and giving up on them."""

import itertools
import logging
from collections.abc import Sequence

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.jobs import Job, Result
from cloud_agents.scheduler.dispatch import Offer
from cloud_agents.scheduler.future import Attempt, Future
from cloud_agents.scheduler.roster import Note, Roster

DEATHS_WORTH_A_WARNING = 3
STAGES = {"fetch", "compute", "send"}

log = logging.getLogger(__name__)


class Attempts:
    """Knows which agent has which job, and times each."""

    def __init__(self, client: CouchDBClient, roster: Roster, timeout: float, note: Note) -> None:
        self._client, self._roster, self._job_timeout, self._note = client, roster, timeout, note
        self._open: dict[str, Attempt] = {}
        self._sequence = itertools.count()

    def all(self) -> list[Attempt]:
        """Return them in the order of their offers. Any thread may ask."""
        return list(self._open.values())

    def live(self) -> list[Attempt]:
        """Return those from which a result can be expected."""
        stalled = {member.id for member in self._roster.members.values() if member.stalled}
        return [each for each in self._open.values() if each.agent and each.agent not in stalled]

    def write(self, offers: Sequence[Offer], now: float) -> None:
        """Write these jobs, and cancel those whose place they take."""
        outdated = dict.fromkeys(offer.replaces for offer in offers if offer.replaces)
        for attempt in outdated:
            attempt.future.offered_leaves.difference_update(attempt.node)
        placed = {offer.future for offer in offers if offer.agent}
        unoffered = [each for each in self.all() if each.agent is None and each.future in placed]
        self._client.create_job(*(self._open_attempt(offer, now) for offer in offers))
        for attempt in (*outdated, *unoffered):
            self.cancel(attempt)

    def update(self, job: Job, at: float) -> tuple[Attempt, Result] | None:
        """Take in a change of a job's document. If it ends an attempt, return how it ended."""
        if not (attempt := self._open.get(job.id)) or job.agent is None:
            return None
        member = self._roster.member(job.agent, at)
        member.progressed, member.stalled = at, False
        attempt.agent, attempt.running = job.agent, True
        if job.status == "running":
            return None
        result = job.result or Result(error="the agent gave no result")
        del self._open[job.id]
        member.answered_at, member.computed_at = at, at - result.seconds.send
        if job.status == "failed" or result.error is not None:
            return attempt, result.replace(error=result.error or "no reason")
        future, seconds, speed = attempt.future, result.seconds, member.speed
        speed.paces[job.job_type].add(max(seconds.compute, 1e-4), future.cost(attempt.node))
        if result.bytes_down >= (size := future.params.download_bytes):
            speed.fetch.add(seconds.fetch, result.bytes_down / size)
            speed.byte_down.add(seconds.fetch, result.bytes_down)
        if result.gradient:
            speed.send.add(seconds.send)
            speed.byte_up.add(seconds.send, result.gradient.size or 1)
        if attempt.found_idle:
            busy = seconds.fetch + seconds.compute + seconds.send
            speed.lag.add(max(0.0, at - attempt.offered_at - busy))
        moved = {"down": result.bytes_down, "up": result.gradient.size if result.gradient else 0}
        self._note("job", agent=job.agent, **seconds.model_dump(include=STAGES), **moved)
        return attempt, result

    def expire(self) -> None:
        """Give up on the attempts of agents that are gone, that missed the offer or that hang."""
        for attempt in self.all():
            if attempt.agent is None:
                continue
            if self._roster.is_gone(attempt.agent):
                self.cancel(attempt)
                if not ((gone := self._roster.members.get(attempt.agent)) and gone.is_paused):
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
            is_overdue = quiet > self._job_timeout * 2 ** (attempt.future.timeouts + 1)
            if member.stalled and (is_overdue or attempt.future.done()):
                attempt.future.timeouts += is_overdue
                self.cancel(attempt)

    def withdraw(self, future: Future, now: float) -> None:
        """Cancel its attempts, but not one that its agent is at and that will tell us its speed."""
        first_of = {each.agent: each for each in reversed(self._open.values()) if each.agent}
        for attempt in self.all():
            is_begun = attempt in first_of.values()
            if attempt.future is future and (attempt.is_copy or not is_begun):
                self.cancel(attempt)
                if is_begun and future.has_gradient:
                    self._await_end_of_pass(attempt, now)

    def _await_end_of_pass(self, attempt: Attempt, now: float) -> None:
        """Keep an agent booked, as it sees a cancellation only between two passes.

        Otherwise its next job would seem late and be copied too, and so on in every step.
        """
        member, future = self._roster.members.get(attempt.agent or ""), attempt.future
        if member and (pace := member.speed.pace(future.request.job_type)):
            began = max(member.computed_at, attempt.ready_at)
            leaf = pace * future.cost(attempt.node) / len(attempt.node)
            if 0 < now - began < leaf * len(attempt.node):
                member.computed_at = now + (began - now) % leaf

    def cancel(self, attempt: Attempt) -> None:
        del self._open[attempt.id]
        self._client.cancel_job(attempt.id)

    def _open_attempt(self, offer: Offer, now: float) -> Job:
        future, node, agent = offer.future, offer.node, offer.agent
        job = future.next_job(node, agent, next(self._sequence))
        attempt = Attempt(job.id, future, node, agent, now, ready_at=now, is_copy=offer.is_copy)
        if member := self._roster.members.get(agent or ""):
            attempt.ready_at += member.delay(future.params)
            has_no_job = all(each.agent != agent for each in self._open.values())
            attempt.found_idle = has_no_job and member.computed_at <= now
            member.progressed = now if has_no_job else member.progressed
            member.holds = future.params.weights_hash
            member.timings = member.timings + 1 if offer.is_timing else 0
        if agent and not (future.barred or offer.is_timing):
            if not future.offered_leaves.isdisjoint(node):
                self._note("reissued", agent=agent, job=job.key)
            future.offered_leaves.update(node)
        self._open[job.id] = attempt
        return job


def _count_death(attempt: Attempt) -> None:
    """Count a death and warn of many. It uses up no tries, since preemption looks the same."""
    future = attempt.future
    future.deaths += attempt.running
    if attempt.running and future.deaths % DEATHS_WORTH_A_WARNING == 0:
        log.warning(
            "%d agents have died at %s. If the system ends them for lack of memory, "
            "set global_batch_size and a smaller batch_size.",
            future.deaths,
            future.request.key(attempt.node),
        )
