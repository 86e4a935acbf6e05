"""Which agent is offered which work. This decides only how soon results come, never their bits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cloud_agents.scheduler.roster import SAMPLES, Member, Roster
from cloud_agents.scheduler.work import Attempt, Work

DEPTH = 2  # One job to do and one to go on with.
MAX_COPIES = 3
WORTH_A_COPY = 0.5  # Seconds that a copy must save.
AWAIT_LOADING = 60  # Seconds that a failed job waits for another agent to load the model.
UNTIMED_PACE = 1e-9
COLD_START = 4  # How many times longer an agent's first job may take than its later ones.
# An agent judged too slow for any job is timed again after this many of its own job times.
RETRY_NEWCOMER, RETRY_KNOWN = 4, 30


class Offer(NamedTuple):
    work: Work
    agent: str | None
    only_to_time: bool = False


class Dispatch:
    """A dispatch is one round of decisions, from a forecast of when each open attempt will end."""

    def __init__(self, roster: Roster, attempts: Iterable[Attempt], now: float) -> None:
        self._roster, self._now = roster, now
        self._agents = {member.id: member for member in roster.available()}
        self._best_pace = min(filter(None, (m.pace for m in self._agents.values())), default=None)
        self._paces = {id: self._expected_pace(member) for id, member in self._agents.items()}
        self._depth: dict[str, int] = defaultdict(int)
        self._busy_for: dict[str, float] = defaultdict(float)
        self._ends_in: dict[Attempt, float] = {}
        for attempt in attempts:
            if member := self._agents.get(attempt.agent or ""):
                self._ends_in[attempt] = self._forecast(member, attempt.work)

    def offers(self, wanted: Sequence[Work]) -> Iterator[Offer]:
        waiting = [work for work in wanted if not work.completed]
        under_way = [work for work in waiting if self._covered(work)]
        for work in waiting:
            if not self._covered(work):
                yield from self._place(work)
        if self._best_pace:
            yield from self._copies(under_way)
            yield from self._timings(waiting)

    def _expected_pace(self, member: Member) -> float:
        """A newcomer is taken to be as fast as the best, until it is shown to be slower."""
        allowance = COLD_START if len(member.paces) == 1 else 1
        return max(self._best_pace or UNTIMED_PACE, (member.pace or 0) / allowance)

    def _forecast(self, member: Member, work: Work) -> float:
        seconds = self._seconds(member, work)
        if not self._depth[member.id] and self._best_pace:
            # A job that is late by some time is expected to need as much again.
            seconds = abs(member.free_since + seconds - self._now)
        self._depth[member.id] += 1
        self._busy_for[member.id] += seconds
        return self._busy_for[member.id]

    def _covered(self, work: Work) -> bool:
        return any(
            attempt.agent and not (self._stalled(attempt) or attempt.agent in work.barred)
            for attempt in work.attempts
        )

    def _stalled(self, attempt: Attempt) -> bool:
        member = self._roster.members.get(attempt.agent or "")
        return member is not None and member.stalled

    def _place(self, work: Work) -> Iterator[Offer]:
        """Offer it to whoever would finish it first, even if that means waiting for them."""
        if not (candidates := self._candidates(work)):
            if not work.issued:
                yield Offer(work, None)
            return
        if work.eager:
            least = min(self._depth[member.id] for member in candidates)
            candidates = [member for member in candidates if self._depth[member.id] == least]
        best = min(candidates, key=lambda m: self._busy_for[m.id] + self._seconds(m, work))
        # The first to have loaded the model leaves the second job to those about to follow it.
        is_early = not best.paces and self._roster.in_state("loading")
        if self._depth[best.id] < (1 if is_early else DEPTH):
            yield Offer(work, best.id)
        self._book(best, work)

    def _candidates(self, work: Work) -> list[Member]:
        allowed = [member for member in self._agents.values() if member.id not in work.barred]
        if not work.failed_by:
            return allowed
        # One broken agent must not use up the job's errors while another could try.
        fresh = [member for member in allowed if member.id not in work.failed_by]
        awaited = self._now - work.failed_at < AWAIT_LOADING and self._roster.in_state("loading")
        if fresh or awaited:
            return [member for member in fresh if member.paces] or fresh
        return allowed

    def _copies(self, works: Sequence[Work]) -> Iterator[Offer]:
        """Offer each idle agent a copy of a job that it would finish sooner."""
        idle = sorted(self._idle(), key=lambda member: self._paces[member.id])
        for work in works:
            ends = [self._ends_in[each] for each in work.attempts if each in self._ends_in]
            member = next((m for m in idle if m.id not in work.barred | work.failed_by), None)
            if not (member and 0 < len(ends) < MAX_COPIES):
                continue
            if self._seconds(member, work) + WORTH_A_COPY < min(ends):
                idle.remove(member)
                self._book(member, work)
                yield Offer(work, member.id)

    def _timings(self, works: Sequence[Work]) -> Iterator[Offer]:
        for member, work in zip(self._idle(), reversed(works), strict=False):
            patience = RETRY_KNOWN if len(member.paces) == SAMPLES else RETRY_NEWCOMER
            rested = self._now - member.free_since > patience * self._seconds(member, work)
            slow = self._seconds(member, work) > 1.5 * (self._best_pace or 0) * work.cost
            if rested and slow and member.id not in work.barred | work.failed_by:
                yield Offer(work, member.id, only_to_time=True)

    def _idle(self) -> list[Member]:
        return [member for member in self._agents.values() if not self._depth[member.id]]

    def _book(self, member: Member, work: Work) -> None:
        self._depth[member.id] += 1
        self._busy_for[member.id] += self._seconds(member, work)

    def _seconds(self, member: Member, work: Work) -> float:
        # A first job's compute may be slow only once, but its transfers come with every job.
        return max(
            self._paces[member.id] * work.cost, member.transfer_seconds * (len(member.paces) == 1)
        )
