"""A thread that writes the run's progress and the machines' credit into the database."""

from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, count
from statistics import median

from cloud_agents.checkpoints.journal import Line
from cloud_agents.checkpoints.state import RunState
from cloud_agents.checkpoints.term import Term
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import StoreError
from cloud_agents.pool.progress import (
    PROGRESS_ID,
    RECORD_PREFIX,
    AgentProgress,
    AwaitedJob,
    Credit,
    Phase,
    RunProgress,
    TermRecord,
)
from cloud_agents.reporting.pace import Pace
from cloud_agents.scheduler.future import Attempt
from cloud_agents.scheduler.roster import Member
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.events import Listener, credit_for, speedup
from cloud_agents.training.results import Share

EVERY_SECONDS, WRITES_A_RECORD = 2.0, 3
MAX_WAITS, RECENT_ROUNDS = 20, 5


class ProgressWriter(Listener):
    """Writes `progress`, and less often the term's record. It reads what other threads change."""

    def __init__(self, term: Term, scheduler: Scheduler, state: RunState, steps: int) -> None:
        self._client, self._clock, self._halt = term.client, term.clock, term.halt
        self._scheduler, self._state, self._steps = scheduler, state, steps
        self._phase: Phase = "starting"
        self._pace = Pace()
        self._speedups: deque[float] = deque(maxlen=RECENT_ROUNDS)
        self._rounds: deque[Sequence[Share]] = deque(maxlen=RECENT_ROUNDS)
        self._loss: float | None = None
        self._credit: dict[str, Credit] = {}
        self._rev: str | None = None
        self._record_rev: str | None = None

    def start(self) -> None:
        self._clock.spawn("progress", self._halt.guard(self._keep))

    def on_phase(self, phase: Phase) -> None:
        self._phase = phase

    def on_round(self, step: int, shares: Sequence[Share], seconds: float) -> None:
        self._speedups.append(speedup(shares, seconds))
        self._rounds.append(shares)
        self.add_credit(shares)

    def add_credit(self, shares: Sequence[Share]) -> None:
        for name, more in credit_for(shares, self._scheduler.roster).items():
            self._credit[name] = self._credit.get(name, Credit()) + more

    def on_metrics(self, line: Line) -> None:
        self._pace.update(line)
        self._loss = line.get("loss", self._loss)

    def close(self) -> None:
        with suppress(StoreError):
            self._write_record(client := self._client.without_retries())
            self._write(client)

    def _keep(self) -> None:
        for number in count():
            if self._halt.reason:
                return
            self._write(self._client)
            if number % WRITES_A_RECORD == 0:
                self._write_record(self._client)
            self._clock.sleep(EVERY_SECONDS)

    def _write(self, client: CouchDBClient) -> None:
        self._rev = client.write_newest(client.database, self._rev, self._progress).rev

    def _write_record(self, client: CouchDBClient) -> None:
        self._record_rev = client.write_newest(client.pool.name, self._record_rev, self._record).rev

    def _record(self) -> TermRecord:
        state, leader = self._state, self._client.term
        return TermRecord(
            id=f"{RECORD_PREFIX}{leader.run_id}-term{leader.term}",
            record="finished" if self._phase == "finished" else "unfinished",
            **leader.model_dump(include={"term", "run_id", "run_name"}),
            step=state.step,
            steps=self._steps,
            eval_loss=state.eval_loss,
            scores=state.scores,
            credit=self._credit.copy(),
            updated_at=self._clock.date(),
        )

    def _progress(self) -> RunProgress:
        state, members, now = self._state, dict(self._scheduler.roster.members), self._clock.now()
        each = self._pace.step_seconds
        attempts = self._scheduler.attempts.all()
        waits = [_wait(each, members, now) for each in attempts if not each.future.done()]
        costs, rate = Counter[str](), self._pace.tokens_per_second
        for share in chain.from_iterable(self._rounds.copy()):
            costs.update({share.agent: share.cost})
        rates = {agent: rate * cost / (costs.total() or 1) for agent, cost in costs.items()}
        busy = {wait.agent for wait in waits}
        return RunProgress(
            id=PROGRESS_ID,
            phase=self._phase,
            step=state.step,
            steps=self._steps,
            loss=self._loss,
            eval_loss=state.eval_loss,
            scores=state.scores,
            seconds_left=round(each * (self._steps - state.step), 1) if each else None,
            agents={id: self._of_agent(m, rates.get(id), id in busy) for id, m in members.items()},
            tokens_per_second=round(rate, 1) or None,
            waits=waits[:MAX_WAITS],
            speedup=median(self._speedups.copy() or [0]) or None,
            updated_at=self._clock.date(),
        )

    def _of_agent(self, member: Member, rate: float | None, has_job: bool) -> AgentProgress:
        roster = self._scheduler.roster
        # Short jobs leave gaps in which no sample of a moment would find it at one.
        has_just_answered = bool(rate) and self._clock.now() - member.answered_at < EVERY_SECONDS
        remark = "stalled" if member.stalled else None
        return AgentProgress(
            silent=round(roster.liveness.silence(member.id), 1),
            gone=member.state == "left",
            tokens=member.tokens,
            tokens_per_second=round(rate, 1) if rate else None,
            is_working=has_job or (has_just_answered and self._phase == "training"),
            mbits_down=_mbits(member.speed.byte_down.value),
            mbits_up=_mbits(member.speed.byte_up.value),
            remark=remark if roster.trusts(member.id) else "set aside",
        )


def _mbits(byte_seconds: float) -> float | None:
    return round(8e-6 / max(byte_seconds, 1e-15), 1) if byte_seconds else None


def _wait(attempt: Attempt, members: dict[str, Member], now: float) -> AwaitedJob:
    future, key = attempt.future, attempt.future.request.key(attempt.node)
    if not (member := members.get(attempt.agent or "")):
        return AwaitedJob(key=key, agent=None)
    paces = (each.speed.pace(future.request.job_type) for each in members.values())
    best = min(filter(None, paces), default=None)
    seconds = round(now - max(member.answered_at, attempt.offered_at), 1)
    return AwaitedJob(
        key=key, agent=member.id, seconds=seconds, usual=best and best * future.cost(attempt.node)
    )
