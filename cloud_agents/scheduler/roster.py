"""The agents as the coordinator sees them: who is there, how fast, and who is trusted."""

import logging
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cloud_agents.jobs import DIED, PROTOCOL, Heartbeat
from cloud_agents.pool.liveness import Liveness

LOOKS_PER_LEASE = 15
STRIKES = 3
SAMPLES = 3
FORGET_AFTER_LEASES = 100

log = logging.getLogger(__name__)


class Note(Protocol):
    def __call__(self, event: str, **facts: object) -> None:
        """Write a line of `events.jsonl`."""


@dataclass(eq=False)
class Member:
    """A member is one agent. All times are the coordinator's, so an agent's clock has no effect."""

    id: str
    progressed: float
    free_since: float
    heartbeat: Heartbeat | None = None
    pass_paces: deque[float] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    writing_paces: deque[float] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    is_to_write: bool = False
    transfer_seconds: float = 0.0
    idle_from_to: tuple[float, float] | None = None
    lapsed: bool = False
    is_known_as_slow: bool = False
    stalled: bool = False
    ready: bool = False
    strikes: int = 0
    tokens: int = 0

    @property
    def paces(self) -> deque[float]:
        """Return its last paces at the work that is due. Writing answers has a speed of its own."""
        return self.writing_paces if self.is_to_write else self.pass_paces

    @property
    def pace(self) -> float | None:
        """Return the seconds for a token, unmoved by one slow job."""
        return statistics.median_low(self.paces) if self.paces else None

    @property
    def state(self) -> str:
        return "left" if self.lapsed else self.heartbeat.state if self.heartbeat else "idle"


class Roster:
    """The roster knows the agents. Only the scheduler's thread changes it, and any may ask."""

    def __init__(self, database: str, lease: float, note: Note) -> None:
        self.members: dict[str, Member] = {}
        self.liveness = Liveness()
        self._database, self._lease, self._note = database, lease, note
        self._set_aside: set[str] = set()

    def member(self, id: str, now: float) -> Member:
        return self.members.setdefault(id, Member(id, now, now))

    def hear(self, heartbeats: Sequence[Heartbeat], now: float) -> None:
        """Take in one look at the pool."""
        for heartbeat in self.liveness.look(heartbeats, now, self._lease):
            if heartbeat.protocol == PROTOCOL:
                self._hear(self.member(heartbeat.id, now), heartbeat, now)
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

    def _hear(self, member: Member, heartbeat: Heartbeat, now: float) -> None:
        before, was_ready = member.heartbeat, member.ready
        if before is None or before.progress != heartbeat.progress or not heartbeat.has_jobs:
            member.progressed, member.stalled = now, False
        ours = heartbeat.serves == self._database
        if not ours and heartbeat.state != "left":
            heartbeat = heartbeat.replace(state="idle", needs_base=False)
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
            log.info("Agent %s left.", member.id)
            self._note("died" if heartbeat.reason == DIED else "left", agent=member.id)

    def available(self) -> list[Member]:
        return [member for member in self._trusted() if member.ready and not member.stalled]

    def most_memory(self) -> int:
        """Return the highest peak of any device."""
        beats = (member.heartbeat for member in self.available() if member.heartbeat)
        return max((device.peak for beat in beats for device in beat.memory), default=0)

    def expect(self, *, writing: bool) -> None:
        """Have all agents compared by their paces at writing answers, or else at passes."""
        for member in self.members.values():
            member.is_to_write = writing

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

    def strike(self, id: str) -> None:
        """Note that the agent failed a job that another has now completed."""
        if member := self.members.get(id):
            member.strikes += 1
            if member.strikes >= STRIKES:
                self.set_aside(id, "it keeps failing jobs that others complete")

    def _trusted(self) -> list[Member]:
        return [member for member in list(self.members.values()) if self.trusts(member.id)]
