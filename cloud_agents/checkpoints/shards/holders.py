"""Who holds which shards, by the holders' own word."""

from collections.abc import Iterable

from cloud_agents.couchdb_client import ANY_AGENT, CouchDBClient
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import SHARD_FORMAT, Heartbeat, Holding, Shard, ShardSet
from cloud_agents.pool.documents import BEGINNING

LOOKS_PER_LEASE = 10


def name_of(shard: Shard, of: ShardSet) -> str:
    place = f"{of.shards.index(shard) + 1} of {len(of.shards)}"
    return f"shard {place} (layers {shard.first_layer} to {shard.last_layer})"


class HolderIndex:
    """The holders that are there now."""

    def __init__(self, heartbeats: Iterable[Heartbeat]) -> None:
        present = [beat for beat in heartbeats if beat.state != "left"]
        self.holdings: dict[str, Holding] = {b.id: b.holding for b in present if b.holding}
        self.machines = {beat.id: beat.machine for beat in present if beat.holding}

    def sets(self, run: str | None = None) -> list[ShardSet]:
        """Of one run or of all, newest first."""
        found = {each.id: each for holding in self.holdings.values() for each in holding.sets}
        known = [s for s in found.values() if s.format <= SHARD_FORMAT and run in (None, s.run)]
        return sorted(known, key=lambda each: (-each.version, each.id))

    def require_readable(self, run: str) -> None:
        """`sets` leaves out those of a later format, so the run would seem to have none."""
        for each in (each for holding in self.holdings.values() for each in holding.sets):
            if each.run == run and each.format > SHARD_FORMAT:
                raise ConfigError(f"the shards have format {each.format}: upgrade cloud-agents")

    def holders(self, shard: Shard) -> list[str]:
        return sorted(id for id, holding in self.holdings.items() if shard.sha256 in holding.held)

    def copies(self, shard: Shard) -> int:
        """Two on one machine count as one."""
        return len({self.machines[holder] for holder in self.holders(shard)})

    def least_copies(self, of: ShardSet) -> int:
        return min(map(self.copies, of.shards))


class HolderWatcher:
    """Follows the holders' heartbeats, and times them on its own clock."""

    def __init__(self, client: CouchDBClient) -> None:
        self.heard: dict[str, float] = {}
        self.moved: dict[str, float] = {}
        self._client, self._lease = client, client.term.lease_seconds
        self._beats: dict[str, Heartbeat] = {}
        self._since, self._looked = BEGINNING, client.clock.now()

    def look(self) -> HolderIndex:
        """Each look waits a little, so a loop around it is paced."""
        client = self._client
        client.clock.sleep(min(0.5, self._lease / LOOKS_PER_LEASE))
        client.patience.halt.check()
        beats, self._since = client.all_changes(Heartbeat, client.pool.name, self._since, ANY_AGENT)
        now = client.clock.now()
        if now - self._looked > self._lease / 2:  # After a gap of ours, silence proves nothing.
            self.heard = dict.fromkeys(self.heard, now)
        self._looked = now
        for beat in beats:
            before = self._beats.get(beat.id)
            if beat.holding:
                self._beats[beat.id], self.heard[beat.id] = beat, now
                if not (before and before.holding and before.holding.moved == beat.holding.moved):
                    self.moved[beat.id] = now
        for id in [id for id, heard in self.heard.items() if now - heard > self._lease]:
            del self.heard[id], self._beats[id], self.moved[id]
        return HolderIndex(self._beats.values())
