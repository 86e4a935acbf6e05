"""`cloud-agents clean`"""

import json
import shutil
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

from cloud_agents.checkpoints.identity import Identity, claim_identity
from cloud_agents.checkpoints.journal import EVENTS, read_journal
from cloud_agents.checkpoints.shards.disk import ShardDisk
from cloud_agents.cli.arguments import settings_of
from cloud_agents.config import Settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import CloudAgentsError, ConfigError, MissingError
from cloud_agents.jobs import Leader
from cloud_agents.launch.embedded import administered_pool
from cloud_agents.leadership.retention import job_databases
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.reporting.console import plain
from cloud_agents.system.files import IDENTITY, listing
from cloud_agents.system.ownership import OwnFiles
from cloud_agents.system.units import size
from cloud_agents.transport.stores import reachable_stores

# Each thing that could go, with the call that removes it.
Removals = Iterator[tuple[str, Callable[[], object]]]


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    wanted = [_old_databases(config)] if arguments.databases else []
    if arguments.events:
        wanted.append(_events(config))
    if arguments.cache:
        wanted.append(_caches())
    if arguments.shard_dir:
        wanted.append(_finished_shards(Path(arguments.shard_dir).expanduser()))
    count = 0
    for found in wanted or [_run_in_pool(config)]:
        for what, remove in found:
            count += 1
            if not arguments.list:
                remove()
            if wanted or arguments.list:
                print(plain(f"{'Would remove' if arguments.list else 'Removed'} {what}"))
    if not (wanted or arguments.list):
        print(f"Removed {count} databases and tensor areas. {config.output_dir} keeps the run.")
    elif not count:
        print("There is nothing of that kind to remove.")


def _run_in_pool(config: Settings) -> Removals:
    with _stopped_run(config) as (client, identity):
        prefix = client.pool.run_prefix(identity.run_id)
        for kind, chunks in reachable_stores(client.pool).items():
            for area in chunks.areas(prefix) if kind != "couchdb" else ():
                yield f"the tensor area {area}", partial(chunks.drop_area, area)
        for name in client.databases(prefix):
            yield f"the database {name}", partial(client.drop_database, name)


def _old_databases(config: Settings) -> Removals:
    """Find those of every term before the pool's newest, whichever run they are of."""
    with _client(config, of_run=False) as client, suppress(MissingError):
        leader = client.get_leader()
        for term, _, name in job_databases(client):
            if leader and term < leader.term:
                yield f"the database {name}", partial(client.drop_database, name)


def _events(config: Settings) -> Removals:
    def rewrite() -> None:
        kept = (json.dumps(line) + "\n" for line in read_journal(path) if line["event"] != "job")
        own.write(path, "".join(kept).encode())

    with _stopped_run(config):
        own, path = OwnFiles(config.output_dir), config.output_dir / EVENTS
        if own.has(path) and (jobs := sum(line["event"] == "job" for line in read_journal(path))):
            yield f"the times of {jobs:,} jobs from {path}", rewrite


def _caches() -> Removals:
    from cloud_agents.checkpoints.base import starts_folder
    from cloud_agents.data.cache import idle_entries  # The others need not wait for transformers.
    from cloud_agents.engine.frozen.cache import cached_files
    from cloud_agents.inference.batches import idle_batches

    for folder in chain(idle_entries(), idle_batches(), listing(starts_folder())):
        held = sum(path.stat().st_size for path in folder.rglob("*"))
        yield f"{folder} ({size(held)})", partial(shutil.rmtree, folder)
    for path in cached_files():  # An agent that has one open goes on with it.
        yield f"{path} ({size(path.stat().st_size)})", path.unlink


def _finished_shards(folder: Path) -> Removals:
    if not folder.is_dir():
        raise ConfigError(f"--shard-dir: {folder} is not a folder")
    with closing(ShardDisk(folder, None)) as disk:
        for each in disk.of_finished_runs():
            what = f"the shards of step {each.version} of the finished run {each.run_name}"
            yield what, partial(disk.drop, each.id)


@contextmanager
def _client(config: Settings, *, of_run: bool = True) -> Iterator[CouchDBClient]:
    with administered_pool(config, of_run=of_run) as pool:
        pool.require_admin()
        yield CouchDBClient(pool, RetryPolicy(seconds=5))


@contextmanager
def _stopped_run(config: Settings) -> Iterator[tuple[CouchDBClient, Identity]]:
    if not (config.output_dir / IDENTITY).exists():
        raise ConfigError(f"{config.output_dir} holds no run. Name it with --config or output_dir=")
    with _client(config) as client:
        identity = claim_identity(config.output_dir)
        assert identity
        if (leader := _living_leader(client)) and leader.run_id == identity.run_id:
            raise CloudAgentsError(f"the run {config.name} is still going. Stop it first.")
        yield client, identity


def _living_leader(client: CouchDBClient) -> Leader | None:
    """Return the leader if it still renews its lease, since a killed one leaves it behind."""
    with suppress(MissingError):
        if (leader := client.get_leader()) and not leader.released:
            time.sleep(leader.lease_seconds / 2)
            return leader if client.get_leader() != leader else None
    return None
