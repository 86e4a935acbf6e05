"""What a pool looks like from outside. Who is alive is told by who writes, never by a date."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from cloud_agents.couchdb_client import ANY_AGENT, CouchDBClient, parse
from cloud_agents.errors import MissingError
from cloud_agents.jobs import BEATS_PER_LEASE, SHARDS_ID, Document, Heartbeat, Leader, ShardOrders
from cloud_agents.leadership.queue import ANY_ENTRY, SILENT_SECONDS, place_of
from cloud_agents.pool import accounts
from cloud_agents.pool.documents import BEGINNING, Where
from cloud_agents.pool.liveness import Liveness
from cloud_agents.pool.progress import (
    PROGRESS_ID,
    QUEUED_PREFIX,
    RECORD_PREFIX,
    QueueEntry,
    RunProgress,
    TermRecord,
)
from cloud_agents.system.clock import Clock

LOOK_SECONDS, PING_SECONDS = 0.2, 1.5
ANY_RECORD: Where = {"record": ["unfinished", "finished"]}
LEAST_PATIENCE = 4.0  # An idle agent beats every 3 seconds.


@dataclass
class Snapshot:
    """This is a pool at one moment.

    `agents` are alive, and `heard` has the seconds since each beat. The `absent` served the run.
    """

    leader: Leader | None
    leader_is_alive: bool
    progress: RunProgress | None
    agents: list[Heartbeat]
    heard: dict[str, float]
    queued: list[QueueEntry]
    orders: ShardOrders | None
    absent: list[Heartbeat]
    records: list[TermRecord]
    pool: str


class Observer:
    """An observer watches a pool, and needs no more than an agent's login."""

    def __init__(self, client: CouchDBClient, clock: Clock) -> None:
        self._client, self._clock, self._now = client, clock, clock.now
        self._began, self._pinged = self._now(), -math.inf
        self._liveness = Liveness()
        self._agents: dict[str, Heartbeat] = {}
        self._queued: dict[str, QueueEntry] = {}
        self._records: dict[str, TermRecord] = {}
        self._since = BEGINNING

    def snapshot(self) -> Snapshot:
        """Return a snapshot. The first waits until all have written, or have had the time to."""
        while True:
            snapshot, doubts = self._look()
            if self._now() - self._began >= max(doubts, default=0):
                return snapshot
            self._clock.sleep(LOOK_SECONDS)

    def _look(self) -> tuple[Snapshot, list[float]]:
        """Return a snapshot, and how long to wait for each who has not been heard."""
        leader, progress, orders = self._read()
        lease = leader.lease_seconds if leader else 0
        patience, doubts = max(LEAST_PATIENCE, 2 * lease / BEATS_PER_LEASE), []

        def lives(seconds: float, *documents: Document | None) -> bool:
            if any(each and self._silence(each) <= max(seconds, lease) for each in documents):
                return True
            doubts.append(seconds)
            return False

        alive = bool(leader and not leader.released and lives(patience, leader, progress))
        if not alive and self._now() - self._pinged >= PING_SECONDS:
            self._pinged = self._now()
            self._client.ping_agents()
        known = progress.agents if progress and alive else {}
        heard: dict[str, float] = {}
        for agent in (each for each in self._agents.values() if each.state != "left"):
            if told := known.get(agent.id):
                heard |= {} if told.gone else {agent.id: min(told.silent, self._silence(agent))}
            elif lives(patience, agent):
                heard[agent.id] = self._silence(agent)
        waiting = [each for each in self._queued.values() if each.queued == "waiting"]
        queued = [each for each in sorted(waiting, key=place_of) if lives(SILENT_SECONDS, each)]
        living, pool = [self._agents[id] for id in heard], self._client.pool.name
        named = {id: _by_invitation(agent, living, pool) for id, agent in self._agents.items()}
        agents = [named[id] for id in sorted(heard)]
        serving = (named[id] for id in known.keys() & named.keys())
        seats = {
            _restart_key(each) for each in serving if leader and each.serves == leader.database
        }
        seats -= set(map(_restart_key, agents))
        absent = {
            _restart_key(each): each for each in named.values() if _restart_key(each) in seats
        }
        gone, records = [*absent.values()], sorted(self._records.values(), key=lambda r: r.term)
        found = Snapshot(
            leader, alive, progress, agents, heard, queued, orders, gone, records, pool
        )
        return found, doubts

    def _read(self) -> tuple[Leader | None, RunProgress | None, ShardOrders | None]:
        client, pool = self._client, self._client.pool.name
        leader = progress = orders = None
        try:
            leader = client.get_leader()
            kinds = ANY_AGENT, ANY_ENTRY, ANY_RECORD
            found, self._since = client.all_changes(Document, pool, self._since, *kinds)
            for document in found:
                self._take_in(document)
            if leader and leader.database:
                progress = client.read(RunProgress, leader.database, PROGRESS_ID)
                orders = client.read(ShardOrders, leader.database, SHARDS_ID)
        except MissingError:  # No run has made the pool yet, or this one was cleaned away.
            self._since = BEGINNING
        watched = leader, progress, *self._agents.values(), *self._queued.values()
        # Each look reads all that changed since the last, so no gap hides a heartbeat.
        self._liveness.look(filter(None, watched), self._now(), math.inf)
        return leader, progress, orders

    def _take_in(self, document: Document) -> None:
        """Go by the id. Only an agent's has a dot, so no agent can pose as a run or its record."""
        id = document.id
        body = {"_id": id, "_rev": document.rev, **(document.model_extra or {})}
        if "." in id:
            if beat := parse(Heartbeat, body):
                self._agents.pop(id, None)  # They are kept in the order of their last beats.
                self._agents[id] = beat
        elif id.startswith(QUEUED_PREFIX) and (entry := parse(QueueEntry, body)):
            self._queued[id] = entry
        elif id.startswith(RECORD_PREFIX) and (kept := parse(TermRecord, body)):
            self._records[id] = kept

    def _silence(self, document: Document) -> float:
        has_written = self._liveness.has_written(document.id)
        return self._liveness.silence(document.id) if has_written else math.inf


def _restart_key(agent: Heartbeat) -> tuple[str, str]:
    """Return its login and its name, which a restart keeps."""
    return agent.id.partition(".")[0], agent.name


def _by_invitation(agent: Heartbeat, living: Iterable[Heartbeat], pool: str) -> Heartbeat:
    """Put the invited name in place of the host's, unless machines that share a token need it."""
    login = agent.id.partition(".")[0]
    machines = {each.machine for each in living if each.id.startswith(f"{login}.")}
    invited = accounts.invited_name(pool, login)
    default = re.fullmatch(rf"{re.escape(agent.machine)}(-\d+)?", agent.name)
    if invited and default and machines <= {agent.machine}:
        return agent.replace(name=invited + (default[1] or ""))
    return agent
