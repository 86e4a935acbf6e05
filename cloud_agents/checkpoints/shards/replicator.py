"""The coordinator's thread that keeps the last checkpoint replicated, while training goes on."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.journal import JOURNALS
from cloud_agents.checkpoints.shards.files import ShardBytes, by_layer
from cloud_agents.checkpoints.shards.holders import HolderIndex, HolderWatcher, name_of
from cloud_agents.checkpoints.shards.placement import HolderSpace, place, room_of, split
from cloud_agents.checkpoints.term import Term
from cloud_agents.config import Settings
from cloud_agents.jobs import SHARDS_ID, Manifest, Shard, ShardOrders, ShardSet
from cloud_agents.transport.chunks import CHUNK_BYTES

log = logging.getLogger(__name__)


@dataclass
class ShardTransfer:
    """This is one shard. `asked` says who is to take it from its `source`, and since when."""

    shard: Shard
    content: ShardBytes
    asked: dict[str, float] = field(default_factory=dict)
    source: Manifest | None = None


class Version(NamedTuple):
    """This is one checkpoint as shards."""

    manifest: ShardSet
    transfers: list[ShardTransfer]

    @property
    def is_moving(self) -> bool:
        return any(each.asked for each in self.transfers)


class Replicator:
    """Places each checkpoint's shards with the holders, and tells them which to drop."""

    def __init__(self, term: Term, config: Settings, run: str) -> None:
        self._client, _, self._clock, self._halt = term
        self._config, self._run, self._tensors = config, run, term.client.tensors
        self._replicas, self._now = config.checkpoint_replicas, term.clock.now
        self._watcher = HolderWatcher(term)
        self._began = self._ordered = self._now()
        self._orders = ShardOrders(id=SHARDS_ID, replicas=self._replicas)
        self._offered: Checkpoint | None = None
        self._taken: Checkpoint | None = None
        self._rested_with: Checkpoint | None = None
        self._complete: Version | None = None
        self._pending: Version | None = None
        self._abandoned: set[str] = set()
        self._stalled: set[str] = set()
        self._last_step: int | None = None
        self._areas = 0
        self._area: str | None = None
        self._warning: str | None = None

    def start(self, resumed_from: Path | None) -> None:
        if resumed_from:
            self.offer(resumed_from)
        self._clock.spawn("shards", self._halt.guard(self._keep))

    def offer(self, path: Path, *, is_last: bool = False) -> None:
        """Have a checkpoint replicated. It is opened now, since rotation may soon remove it."""
        checkpoint = Checkpoint.read(path, verify=False)
        self._last_step = checkpoint.state.step if is_last else None
        self._offered = checkpoint

    def wait(self) -> None:
        """Wait until the last checkpoint is as well replicated as it can be."""
        if self._rested_with is not self._offered:
            log.info("Waiting for the holders to take the last checkpoint.")
        while self._rested_with is not self._offered:
            self._clock.sleep(0.1)
            self._halt.check()

    def _keep(self) -> None:
        while True:
            holders, offered = self._watcher.look(), self._offered
            busy = self._pending and self._pending.is_moving
            if offered and offered is not self._taken and holders.holdings and not busy:
                self._take(offered, holders)
            for version in self._versions:
                self._place(version.transfers, holders)
            self._promote(holders)
            self._order(holders)
            if unsent := [each for each in self._transfers if each.asked and not each.source]:
                self._upload(unsent[0])
            elif not any(version.is_moving for version in self._versions):
                self._rest(holders, offered)

    @property
    def _versions(self) -> list[Version]:
        return [version for version in (self._complete, self._pending) if version]

    @property
    def _transfers(self) -> list[ShardTransfer]:
        return [each for version in self._versions for each in version.transfers]

    def _take(self, checkpoint: Checkpoint, holders: HolderIndex) -> None:
        if self._pending:
            self._abandoned.add(self._pending.manifest.id)
        paths = [self._config.output_dir / name for name in JOURNALS]
        layers = by_layer(checkpoint, {path.name: path.read_bytes() for path in paths})
        sites, step = self._sites(holders), checkpoint.state.step
        contents = split(layers, step, [self._halved(sites, holders), sites], self._replicas)
        shards = [each.describe() for each in contents]
        manifest = ShardSet(run=self._run, run_name=self._config.name, version=step, shards=shards)
        self._abandoned.discard(manifest.id)
        self._stalled.clear()
        self._pending = Version(manifest, list(map(ShardTransfer, shards, contents)))
        self._taken = checkpoint

    def _halved(
        self, sites: dict[str, HolderSpace], holders: HolderIndex
    ) -> dict[str, HolderSpace]:
        """Return half of the room that this run may use, since two versions must fit at once."""
        sizes = {s.sha256: s.size for each in holders.sets(self._run) for s in each.shards}
        used = {id: sum(sizes.get(s, 0) for s in holders.holdings[id].held) for id in sites}
        return {id: site._replace(room=(site.room + used[id]) / 2) for id, site in sites.items()}

    def _sites(self, holders: HolderIndex) -> dict[str, HolderSpace]:
        room = {id: room_of(holding) for id, holding in holders.holdings.items()}
        for each in self._transfers:
            for holder in each.asked.keys() & room.keys() - set(holders.holders_of(each.shard)):
                room[holder] -= each.shard.size
        room |= dict.fromkeys(self._stalled & room.keys(), 0)
        return {id: HolderSpace(holders.machines[id], room[id]) for id in room}

    def _place(self, transfers: list[ShardTransfer], holders: HolderIndex) -> None:
        for each in transfers:
            for holder in list(each.asked):
                if self._has_answered(holder, each, holders):
                    del each.asked[holder]
        sizes = [each.shard.size for each in transfers]
        already = [{*holders.holders_of(each.shard), *each.asked} for each in transfers]
        added = place(sizes, self._sites(holders), self._replicas, already)
        for each, chosen in zip(transfers, added, strict=True):
            each.asked.update(dict.fromkeys(chosen, self._now()))

    def _has_answered(self, holder: str, transfer: ShardTransfer, holders: HolderIndex) -> bool:
        """Say whether it has the shard, has left, lacks room or has gone silent."""
        holding = holders.holdings.get(holder)
        if holding is None or transfer.shard.sha256 in holding.held or room_of(holding) <= 0:
            return True
        quiet = self._now() - max(transfer.asked[holder], self._watcher.moved[holder])
        if transfer.source and quiet > self._config.job_timeout:
            log.warning("The holder %s takes no shards, and gets no more.", holder)
            self._stalled.add(holder)
        return holder in self._stalled

    def _promote(self, holders: HolderIndex) -> None:
        """Let the new version replace the last, once it is as well replicated as any before it."""
        if (pending := self._pending) and not pending.is_moving:
            older = [s for s in holders.sets(self._run) if s.version <= pending.manifest.version]
            best = max(map(holders.least_copies, older), default=0)
            if holders.least_copies(pending.manifest) >= min(self._replicas, max(1, best)):
                self._complete, self._pending = pending, None

    def _order(self, holders: HolderIndex) -> None:
        wanted: dict[str, list[str]] = {}
        for each in self._transfers:
            for holder in each.asked:
                wanted.setdefault(holder, []).append(each.shard.sha256)
        orders = self._orders.replace(
            sets=[version.manifest for version in self._versions],
            wanted=wanted,
            sources={each.shard.sha256: each.source for each in self._transfers if each.source},
            drop=self._outdated(holders),
            finished=[
                v.manifest.id for v in self._versions if v.manifest.version == self._last_step
            ],
        )
        if orders != self._orders or not orders.rev:
            self._ordered = self._now()
            self._orders = self._client.overwrite(self._client.database, orders)

    def _outdated(self, holders: HolderIndex) -> list[str]:
        """Return the versions to drop. The best replicated stays, even an earlier term's."""
        kept, step = {v.manifest.id for v in self._versions}, self._taken and self._taken.state.step
        known = [each for each in holders.sets(self._run) if each.version <= (step or 0)]

        def sort_key(each: ShardSet) -> tuple[int, int, bool]:
            return (
                min(holders.least_copies(each), self._replicas),
                each.version,
                each.id in kept,
            )

        best = max(known, key=sort_key, default=None)
        if best is None or not holders.least_copies(best):
            return [each.id for each in known if each.id in self._abandoned]
        return [each.id for each in known if each.id not in {*kept, best.id}]

    def _upload(self, transfer: ShardTransfer) -> None:
        client, term = self._client, self._client.term
        if self._area is None:
            self._areas += 1
            self._area = client.pool.area(term.run_id, term.term, f"shards{self._areas}")
            self._tensors.create_area(self._area)
        transfer.source = self._tensors.put_bytes(
            self._area,
            transfer.shard.sha256,
            transfer.shard.size,
            lambda index: transfer.content.read(index * CHUNK_BYTES, CHUNK_BYTES),
            self._halt.check,
        )
        transfer.asked = dict.fromkeys(transfer.asked, self._now())

    def _rest(self, holders: HolderIndex, offered: Checkpoint | None) -> None:
        """Tidy up and warn of a shortfall, now that nothing is on its way."""
        if self._area:
            for each in self._transfers:
                each.source = None
            self._tensors.drop_area(self._area)
            self._area = None
        if self._orders.drop and self._now() - self._ordered < self._config.lease_seconds:
            return  # Room is about to come free.
        if self._now() - self._began > self._config.lease_seconds or holders.holdings:
            if (warning := self._shortfall(holders)) and warning != self._warning:
                log.warning("%s", warning)
            self._warning = warning
            if offered is self._taken or not holders.holdings:
                self._rested_with = offered

    def _shortfall(self, holders: HolderIndex) -> str | None:
        wanted, machines = self._replicas, len(set(holders.machines.values()))
        if machines < wanted:
            return (
                f"checkpoint_replicas is {wanted}, and holders are on {machines} machine(s). "
                "Start agents with --shard-dir on more."
            )
        for newest in (version.manifest for version in self._versions[-1:]):
            shard = min(newest.shards, key=holders.copies)
            if holders.copies(shard) < wanted:
                return (
                    f"The holders have too little room: {name_of(shard, newest)} has "
                    f"{holders.copies(shard)} of its {wanted} copies. Add holders or disk. "
                    "They must fit two checkpoints, with a fifth to spare."
                )
        return None
