"""The coordinator's thread that keeps the last checkpoint replicated, while training goes on."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.journal import JOURNALS
from cloud_agents.checkpoints.shards.files import ShardBytes, by_layer
from cloud_agents.checkpoints.shards.holders import HolderIndex, HolderWatcher, name_of
from cloud_agents.checkpoints.shards.placement import Site, place, room_of
from cloud_agents.checkpoints.shards.splitting import split
from cloud_agents.checkpoints.term import Term
from cloud_agents.config import Settings
from cloud_agents.jobs import SHARDS_ID, Manifest, Shard, ShardOrders, ShardSet
from cloud_agents.transport.chunks import CHUNK_BYTES

log = logging.getLogger(__name__)


@dataclass
class Version:
    """This is one checkpoint as shards.

    For each, `asked` says who is to take it, and since when.
    """

    manifest: ShardSet
    contents: list[ShardBytes]
    asked: list[dict[str, float]]
    sources: dict[str, Manifest] = field(default_factory=dict)

    @property
    def is_moving(self) -> bool:
        return any(self.asked)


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
                self._place(version, holders)
            self._promote(holders)
            self._order(holders)
            if not (self._upload_one() or any(version.is_moving for version in self._versions)):
                self._rest(holders, offered)

    @property
    def _versions(self) -> list[Version]:
        return [version for version in (self._complete, self._pending) if version]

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
        self._pending, self._taken = Version(manifest, contents, [{} for _ in shards]), checkpoint

    def _halved(self, sites: dict[str, Site], holders: HolderIndex) -> dict[str, Site]:
        """Return half of the room that this run may use, since two versions must fit at once."""
        sizes = {s.sha256: s.size for each in holders.sets(self._run) for s in each.shards}
        used = {id: sum(sizes.get(s, 0) for s in holders.holdings[id].held) for id in sites}
        return {id: site._replace(room=(site.room + used[id]) / 2) for id, site in sites.items()}

    def _sites(self, holders: HolderIndex) -> dict[str, Site]:
        room = {id: room_of(holding) for id, holding in holders.holdings.items()}
        for version in self._versions:
            for shard, asked in zip(version.manifest.shards, version.asked, strict=True):
                for holder in asked.keys() & room.keys() - set(holders.holders_of(shard)):
                    room[holder] -= shard.size
        room |= dict.fromkeys(self._stalled & room.keys(), 0)
        return {id: Site(holders.machines[id], room[id]) for id in room}

    def _place(self, version: Version, holders: HolderIndex) -> None:
        shards = version.manifest.shards
        for shard, asked in zip(shards, version.asked, strict=True):
            for holder, since in list(asked.items()):
                if self._has_answered(holder, since, shard, version, holders):
                    del asked[holder]
        already = [
            {*holders.holders_of(s), *asked} for s, asked in zip(shards, version.asked, strict=True)
        ]
        added = place([s.size for s in shards], self._sites(holders), self._replicas, already)
        for asked, chosen in zip(version.asked, added, strict=True):
            asked.update(dict.fromkeys(chosen, self._now()))

    def _has_answered(
        self, holder: str, since: float, shard: Shard, version: Version, holders: HolderIndex
    ) -> bool:
        """Say whether it has the shard, has left, lacks room or has gone silent."""
        holding = holders.holdings.get(holder)
        if holding is None or shard.sha256 in holding.held or room_of(holding) <= 0:
            return True
        quiet = self._now() - max(since, self._watcher.moved[holder])
        if shard.sha256 in version.sources and quiet > self._config.job_timeout:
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
        for version in self._versions:
            for shard, asked in zip(version.manifest.shards, version.asked, strict=True):
                for holder in asked:
                    wanted.setdefault(holder, []).append(shard.sha256)
        orders = self._orders.replace(
            sets=[version.manifest for version in self._versions],
            wanted=wanted,
            sources={sha: m for version in self._versions for sha, m in version.sources.items()},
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

        def merit(each: ShardSet) -> tuple[int, int, bool]:
            return (
                min(holders.least_copies(each), self._replicas),
                each.version,
                each.id in kept,
            )

        best = max(known, key=merit, default=None)
        if best is None or not holders.least_copies(best):
            return [each.id for each in known if each.id in self._abandoned]
        return [each.id for each in known if each.id not in {*kept, best.id}]

    def _upload_one(self) -> bool:
        for version in self._versions:
            for index, shard in enumerate(version.manifest.shards):
                if version.asked[index] and shard.sha256 not in version.sources:
                    version.sources[shard.sha256] = self._upload(shard, version.contents[index])
                    version.asked[index] = dict.fromkeys(version.asked[index], self._now())
                    return True
        return False

    def _upload(self, shard: Shard, content: ShardBytes) -> Manifest:
        client, term = self._client, self._client.term
        if self._area is None:
            self._areas += 1
            self._area = client.pool.area(term.run_id, term.term, f"shards{self._areas}")
            self._tensors.create_area(self._area)
        return self._tensors.put_bytes(
            self._area,
            shard.sha256,
            shard.size,
            lambda index: content.read(index * CHUNK_BYTES, CHUNK_BYTES),
            self._halt.check,
        )

    def _rest(self, holders: HolderIndex, offered: Checkpoint | None) -> None:
        """Tidy up and warn of a shortfall, now that nothing is on its way."""
        if self._area:
            for version in self._versions:
                version.sources.clear()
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
