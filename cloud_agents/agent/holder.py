"""An agent's thread that holds shards. It takes and sends them through the tensor store."""

import logging
import math
from collections.abc import Callable
from contextlib import closing, suppress

from cloud_agents.agent.heartbeat import Heartbeater
from cloud_agents.checkpoints.shards.disk import ShardDisk
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import BadResultError, ConfigError, DiskError, ForbiddenError, MissingError
from cloud_agents.jobs import SHARDS_ID, Holding, Leader, Manifest, ShardOrders, ShardRequest
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.transport.tensors import Tensors

LOOK_SECONDS = 0.5
SCRUB_SECONDS = 3600
# After a fault of its disk or a bad download, a holder offers no room for this long.
REST_SECONDS = 60
MAX_ANNOUNCED = 6

log = logging.getLogger(__name__)


class Holder:
    """A holder keeps shards. Each heartbeat names them all, in case the database has lost that."""

    def __init__(
        self,
        disk: ShardDisk,
        pool: Pool,
        open_tensors: Callable[[Leader, RetryPolicy], Tensors],
        heartbeater: Heartbeater,
        clock: Clock,
        halt: Halt,
    ) -> None:
        self._disk, self._pool, self._open_tensors = disk, pool, open_tensors
        self._heartbeater, self._clock, self._halt = heartbeater, clock, halt
        self._retry = RetryPolicy(clock, halt)
        self._sent: dict[str, Manifest | None] = {}
        self._moved = 0
        self._scrubbed, self._failed = self._clock.now(), -math.inf

    def hold(self) -> None:
        with closing(self._disk):
            self._announce(load=1, checking=True)
            while not self._halt.reason:
                thorough = self._clock.now() - self._scrubbed > SCRUB_SECONDS
                self._disk.scrub(self._advance, thorough=thorough)
                self._scrubbed = self._clock.now() if thorough else self._scrubbed
                try:
                    self._follow_orders()
                except (OSError, BadResultError, ConfigError, DiskError) as error:
                    log.warning("Cannot hold shards: %s", error)
                    self._failed = self._clock.now()
                self._announce(load=0)
                self._clock.sleep(LOOK_SECONDS)

    def _follow_orders(self) -> None:
        if not (leader := self._heartbeater.leader):
            return
        client = CouchDBClient(self._pool, self._retry, leader)
        # The orders may have changed while we followed them. The next look will tell.
        with suppress(ForbiddenError, MissingError):
            if not (orders := client.read(ShardOrders, client.database, SHARDS_ID)):
                return
            for id in orders.drop:
                self._disk.drop(id)
            request = orders.request
            if request and request.agent == self._id and request.id not in self._sent:
                self._send(request, leader)
            if not self._is_resting:
                self._take(orders, leader)

    def _take(self, orders: ShardOrders, leader: Leader) -> None:
        wanted = orders.wanted.get(self._id, [])
        for manifest in orders.sets:
            finished = manifest.id in orders.finished
            for shard in manifest.shards:
                held, source = self._disk.held, orders.sources.get(shard.sha256)
                if shard.sha256 in held:
                    self._disk.add(manifest, finished=finished)  # Two versions may share a shard.
                elif shard.sha256 in wanted and source:
                    if sum(held.values()) + shard.size > self._disk.capacity():
                        raise DiskError(f"there is no room for {shard.size / 1e6:,.0f} MB more")
                    self._announce(load=1)
                    self._disk.add(manifest, finished=finished)
                    tensors = self._open_tensors(leader, self._retry)
                    self._disk.receive(tensors, source, shard, self._advance)

    def _send(self, request: ShardRequest, leader: Leader) -> None:
        self._announce(load=1)
        sent = None
        if request.sha256 in self._disk.held:
            path, name = self._disk.path(request.sha256), f"{self._id}.{request.id}"
            tensors = self._open_tensors(leader, self._retry)
            sent = tensors.put_file(request.area, name, path, self._advance)
        self._sent = {request.id: sent}
        self._announce(load=0)
        self._disk.check(request.sha256, self._advance, thorough=True)

    def _announce(self, load: int, *, checking: bool = False) -> None:
        disk, leader, held = self._disk, self._heartbeater.leader, self._disk.held
        name = leader and leader.run_name
        sets = sorted(disk.sets.values(), key=lambda each: each.run_name == name)[-MAX_ANNOUNCED:]
        before = self._heartbeater.heartbeat.holding
        holding = Holding(
            capacity=0,
            checking=checking,
            used=sum(held.values()),
            load=load,
            moved=self._moved,
            sets=sets,
            held=sorted(held.keys() & {shard.sha256 for each in sets for shard in each.shards}),
            sent=self._sent,
        )
        with suppress(OSError):
            holding = holding.replace(
                capacity=0 if self._is_resting or checking else disk.capacity()
            )
        self._heartbeater.note(holding=holding)
        if not before or (before.held, before.sent) != (holding.held, holding.sent):
            self._heartbeater.announce()

    def _advance(self) -> None:
        self._moved += 1
        if holding := self._heartbeater.heartbeat.holding:
            self._heartbeater.note(holding=holding.replace(moved=self._moved))

    @property
    def _id(self) -> str:
        return self._heartbeater.heartbeat.id

    @property
    def _is_resting(self) -> bool:
        return self._clock.now() - self._failed < REST_SECONDS
