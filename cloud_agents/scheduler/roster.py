"""The agents as the coordinator sees them: who is there, how fast, and who is trusted."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cloud_agents.jobs import DIED, PROTOCOL, Heartbeat, Job, Params
from cloud_agents.pool.accounts import machine_name
from cloud_agents.pool.liveness import Liveness
from cloud_agents.scheduler.speed import Speed

LOOKS_PER_LEASE = 15
STRIKES = 3
FORGET_AFTER_LEASES = 100

Note = Callable[..., None]  # It writes an event and its facts into `events.jsonl`.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Member:
    """A member is one agent. Its moments are on the coordinator's clock.

    `holds` is the hash of the weights that it was last asked for, and `timings` counts the jobs in
    a row that it has had only to be timed.
    """

    id: str
    known_since: float
    progressed: float
    computed_at: float
    answered_at: float
    heartbeat: Heartbeat | None = None
    speed: Speed = field(default_factory=Speed)
    holds: str | None = None
    timings: int = 0
    idle_from_to: tuple[float, float] | None = None
    lapsed: bool = False
    stalled: bool = False
    ready: bool = False
    strikes: int = 0
    tokens: int = 0

    def delay(self, params: Params | None) -> float:
        """Return the seconds until it could begin a job with these weights, or with any new."""
        has_them = params is not None and params.weights_hash == self.holds
        return self.speed.lag.value + (0.0 if has_them else self.speed.fetch.value)

    @property
    def is_group(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.is_group

    @property
    def is_paused(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.pause is not None

    @property
    def state(self) -> str:
        return "left" if self.lapsed else self.heartbeat.state if self.heartbeat else "idle"


class Roster:
    """The roster knows the agents. Any thread may ask it, or set an agent aside.

    `left_out` names those whose transfers slow the others, each with the run's pace with it.
    """

    def __init__(self, database: str, lease: float, note: Note) -> None:
        self.members: dict[str, Member] = {}
        self.left_out: dict[str, float] = {}
        self.liveness = Liveness()
        self._database, self._lease, self._note = database, lease, note
        self._set_aside: set[str] = set()

    def member(self, id: str, now: float) -> Member:
        return self.members.setdefault(id, Member(id, now, now, now, now))

    def update(self, heartbeats: Sequence[Heartbeat], now: float) -> None:
        """Take in one look at the pool."""
        for heartbeat in self.liveness.look(heartbeats, now, self._lease):
            if heartbeat.protocol == PROTOCOL:
                self._update(self.member(heartbeat.id, now), heartbeat, now)
            elif self.liveness.has_written(heartbeat.id):
                versions = f"protocol {heartbeat.protocol}, and this run protocol {PROTOCOL}"
                self.set_aside(heartbeat.id, f"it speaks {versions}. Install one version on both")
        for member in list(self.members.values()):
            silence = self.liveness.silence(member.id)
            if member.heartbeat is None:  # It is known only from a claim.
                silence = self.liveness.watched_since(member.progressed)
            if silence > self._lease * FORGET_AFTER_LEASES:
                del self.members[member.id]
                self.liveness.forget(member.id)
            # The next look would come after the lease's end.
            elif silence > self._lease * (1 - 1 / LOOKS_PER_LEASE) and not member.lapsed:
                if member.ready:
                    log.info("Agent %s has gone silent.", member.id)
                    self._note("died", agent=member.id)
                member.lapsed, member.ready = True, False

    def _update(self, member: Member, heartbeat: Heartbeat, now: float) -> None:
        before, was_ready = member.heartbeat, member.ready
        if before is None or before.progress != heartbeat.progress or not heartbeat.has_jobs:
            member.progressed, member.stalled = now, False
        ours = heartbeat.serves == self._database
        if not ours and heartbeat.state not in ("left", "paused"):
            heartbeat = heartbeat.replace(state="idle", wants_base=None)
        if heartbeat.state == "unfit" and member.state != "unfit":
            log.warning("Agent %s stays out of this run: %s", member.id, heartbeat.reason)
        idle_since = member.idle_from_to[0] if member.idle_from_to else now
        member.idle_from_to = None if heartbeat.has_jobs else (idle_since, now)
        member.heartbeat, member.lapsed = heartbeat, False
        member.ready = heartbeat.state == "ready"
        if member.ready and not was_ready:
            log.info("Agent %s joined (%s).", member.id, heartbeat.device)
            self._note("joined", agent=member.id, name=heartbeat.name)
        elif was_ready and not member.ready:
            log.info(
                "Agent %s %s.", member.id, f"is {heartbeat.pause}" if heartbeat.pause else "left"
            )
            self._note("died" if heartbeat.reason == DIED else "left", agent=member.id)

    def available(self) -> list[Member]:
        return [member for member in self._trusted() if member.ready and not member.stalled]

    def machine_of(self, id: str) -> str:
        """Return the name that the agent's credit goes to."""
        beat = member.heartbeat if (member := self.members.get(id)) else None
        return machine_name(self._database.partition("-")[0], id, beat.machine if beat else id)

    def most_memory(self) -> int:
        """Return the highest peak of any device."""
        beats = (member.heartbeat for member in self.available() if member.heartbeat)
        return max((device.peak for beat in beats for device in beat.memory), default=0)

    def in_state(self, state: str) -> list[Member]:
        return [member for member in self._trusted() if member.state == state]

    def has_missed(self, id: str, offered_at: float) -> bool:
        """Say whether the agent has said for a whole lease after an offer that it has no job."""
        idle = self.members[id].idle_from_to
        return idle is not None and idle[1] - max(idle[0], offered_at) > self._lease

    def is_gone(self, id: str) -> bool:
        member = self.members.get(id)
        return member is None or member.state in ("left", "unfit") or not self.trusts(id)

    def trusts(self, id: str | None) -> bool:
        return id not in self._set_aside

    def set_aside(self, id: str, reason: str) -> None:
        if self.trusts(id):
            self._set_aside.add(id)
            log.warning("Agent %s is set aside: %s.", id, reason)

    def credit(self, counted: Sequence[Job], failed_by: set[str]) -> None:
        """Note whose jobs of a request have counted, and who only failed where others did not."""
        for job in counted:
            if member := self.members.get(str(job.agent)):
                member.strikes = 0
                member.tokens += job.params.tokens
        for id in sorted(failed_by - {job.agent for job in counted}):
            if member := self.members.get(id):
                member.strikes += 1
                if member.strikes >= STRIKES:
                    self.set_aside(id, "it keeps failing jobs that others complete")

    def _trusted(self) -> list[Member]:
        return [member for member in list(self.members.values()) if self.trusts(member.id)]
