"""The agent: it serves whoever leads the pool, run after run, until it is halted."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from cloud_agents.agent.base_model import obtain_base, require_disk_for_base
from cloud_agents.agent.heartbeat import Heartbeater, ProgressCounter, agent_id, first_heartbeat
from cloud_agents.agent.holder import Holder
from cloud_agents.agent.load import Brake
from cloud_agents.agent.options import AgentOptions
from cloud_agents.agent.session import NOT_THE_JOBS_FAULT, WAIT_SECONDS, TermSession, describe
from cloud_agents.agent.worker import LoadedModel, Worker
from cloud_agents.checkpoints.shards.disk import ShardDisk
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.engine import devices, memory
from cloud_agents.engine.loading import RESIDENT, Placement
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.parallel.group import Groups
from cloud_agents.engine.placement import Budget, FolderOf, planners
from cloud_agents.engine.replica import Engine, Replica
from cloud_agents.errors import (
    CloudAgentsError,
    ConfigError,
    DeposedError,
    MissingError,
    ProtocolError,
    StoppedError,
)
from cloud_agents.jobs import BaseFiles, Leader, Pause, Recipe, Run
from cloud_agents.objectives import OBJECTIVES, loss_of
from cloud_agents.pool.documents import BEGINNING
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.transport.chunks import Chunks
from cloud_agents.transport.stores import open_store
from cloud_agents.transport.tensors import Tensors

FIRST_WAIT_SECONDS = 0.05

Build = Callable[[Recipe, Path | None, torch.device, int, Loss, Placement], Engine]
OpenStore = Callable[[Pool, Leader], Chunks]

log = logging.getLogger(__name__)


class Agent:
    """An agent is handed how it builds its model, reaches the tensors and does a job."""

    def __init__(
        self,
        pool: Pool,
        options: AgentOptions,
        clock: Clock | None = None,
        build: Build = Replica.build,
        id: str | None = None,
        open_store: OpenStore = open_store,
        worker: type[Worker] = Worker,
        brake: Brake | None = None,
    ) -> None:
        self.halt = Halt()
        self._clock = clock or Clock()
        self._pool, self._options = pool, options
        self._open_store, self._worker, self._brake = open_store, worker, brake or Brake()
        self._device = devices.choose_device(options.device)
        if options.memory_gb:
            if options.group.is_group:
                raise ConfigError("--memory-gb is for one device. Start one agent for each device.")
            devices.limit(self._device, options.memory_gb * 1e9 - memory.BARE["gpu"])
        self._build, self._counter = build, ProgressCounter()
        group = options.group
        self._groups = Groups(group, self._device, options.threads) if group.is_group else None
        client = CouchDBClient(pool, RetryPolicy(self._clock, self.halt))
        self.id = id or agent_id(pool.login, options.name, self._clock.nonce())
        hardware = devices.hardware(self._device)
        hardware = f"{group.devices} x {hardware}" if group.devices > 1 else hardware
        heartbeat = first_heartbeat(self.id, options, hardware)
        self._heartbeater = Heartbeater(
            client, self._clock, self.halt, heartbeat, self._live_fields
        )
        self._kept: tuple[object, list[LoadedModel]] | None = None
        self._swapping = threading.Lock()
        self._session: TermSession | None = None
        self._holder = None
        if options.shard_dir:
            disk = ShardDisk(options.shard_dir, options.shard_bytes)
            self._holder = Holder(
                disk, pool, self._tensors, self._heartbeater, self._clock, self.halt
            )

    def start(self) -> None:
        """Work in the background. Whatever ends the agent is left in `halt`."""
        self._clock.spawn("heartbeat", self.halt.guard(self._heartbeater.beat))
        self._clock.spawn("agent", self.halt.guard(self._follow))
        if self._holder:
            self._clock.spawn("holder", self.halt.guard(self._holder.hold))

    def leave(self, pause: Pause | None = None) -> None:
        """Stop, and hand back any job at once."""
        self.halt.request(StoppedError())
        with suppress(CloudAgentsError):
            self._heartbeater.last_beat(state="left", pause=pause)
        if self._groups:
            self._groups.close()

    def _follow(self) -> None:
        pause, idle_since = FIRST_WAIT_SECONDS, self._clock.now()
        while True:
            self.halt.check()
            if not self._heartbeater.is_resting and (leader := self._heartbeater.look()):
                with suppress(DeposedError, MissingError):
                    self._serve(leader)
                self.halt.check()
                log.info("Done with the run %s for now. Waiting for a run.", leader.run_name)
                self._heartbeater.announce(state="idle", serves=None, reason=None, wants_base=None)
                pause, idle_since = FIRST_WAIT_SECONDS, self._clock.now()
            elif self._kept and self._clock.now() - idle_since > self._options.keep_seconds:
                log.info("Freeing the device until the next run.")
                self._drop_models()
                if self._groups:
                    self._groups.close()
            self._clock.sleep(pause)
            pause = min(1.2 * pause, WAIT_SECONDS)

    def _serve(self, leader: Leader) -> None:
        log.info("Joining the run %s.", leader.run_name)
        halt = Halt(self.halt)
        retry = RetryPolicy(self._clock, halt)
        client = CouchDBClient(self._pool, retry, leader)
        self._heartbeater.announce(state="loading", serves=client.database)
        reason = None
        try:
            run, tensors = client.get_run(), self._tensors(leader, retry)
            models = self._load(run, client, tensors)
        except (*NOT_THE_JOBS_FAULT, MissingError):
            raise
        except Exception as error:
            reason = describe(error)
        if reason is not None:  # Only now is the error gone, which holds what was loaded.
            self._stay_out(client.database, reason)
        worker = self._worker(models, run, tensors, client.get_version, self._clock)
        self._session = TermSession(self._heartbeater, worker, client, self._clock, halt)
        try:
            self._session.work(self._brake)
        finally:
            self._session, self._brake.is_computing = None, False
            halt.request(DeposedError("the term is over"))
            tensors.release_buffers()

    def _stay_out(self, database: str, reason: str) -> NoReturn:
        log.warning("Staying out of this run: %s", reason)
        devices.release_memory()
        self._heartbeater.announce(state="unfit", reason=reason, wants_base=None)
        while True:
            self._heartbeater.require_term(database)
            self._clock.sleep(WAIT_SECONDS)

    def _tensors(self, leader: Leader, retry: RetryPolicy) -> Tensors:
        return Tensors(retry.call(self._open_store, self._pool, leader), retry)

    def _load(self, run: Run, client: CouchDBClient, tensors: Tensors) -> list[LoadedModel]:
        """Return the run's model and any teacher. They may be the last run's."""
        if run.objective not in OBJECTIVES:
            raise ProtocolError(f"it knows no objective {run.objective}. Upgrade cloud-agents.")
        group = self._groups and self._groups.choose(run)
        needs = run.recipe, run.objective, run.options, run.workload, run.teacher, group
        if not (self._kept and self._kept[0] == needs):
            self._drop_models()  # The next may not fit beside them.
            ask = partial(self._ask_for_base, client)

            def obtain(own: Run) -> Path | None:
                return obtain_base(own.recipe, self._options, ask, tensors, self._counter)

            self._kept = needs, list(self._built(run, obtain))
        for model in self._kept[1]:
            model.engine.begin_run()
        return self._kept[1]

    def _drop_models(self) -> None:
        with self._swapping:
            kept, self._kept = self._kept, None
        for model in kept[1] if kept else ():
            model.close()

    def _built(self, run: Run, obtain: FolderOf) -> Iterator[LoadedModel]:
        """Refuse what does not fit before the download, unless the model's code comes with that.

        A group of devices holds the run's model, and its first device any teacher beside that.
        """
        options, loss = self._options, loss_of(run)
        budget = Budget(self._device, options.memory_gb, options.sharers)
        planned = planners(
            run, lambda own: obtain(own) if own.recipe.remote_code else None, loss, budget
        )
        in_group = run if self._groups else None
        placements = [RESIDENT if each.run is in_group else each.placement() for each in planned]
        for planner, placement in zip(planned, placements, strict=True):
            require_disk_for_base(own := planner.run, options, planner.cache_bytes(placement))
            base = planner.folder or obtain(own)
            where = self._device, options.threads, loss, placement
            build: Callable[[], Engine] = partial(self._build, own.recipe, base, *where)
            if self._groups and own is run:
                build = partial(self._groups.build, run, base, loss)
            model = LoadedModel(build, self._counter)
            if list(model.engine.weights.layout.items()) != list(own.layout.items()):
                raise ProtocolError(
                    f"with {model.engine.profile.libraries} the model has other tensors than the "
                    "coordinator's. Install the versions that it has."
                )
            yield model

    def _live_fields(self) -> dict[str, Any]:
        """Return what each heartbeat reads anew."""
        vitals: dict[str, Any] = {
            "progress": self._counter.count,
            "download": self._counter.download,
            "memory": [],
            "has_jobs": bool((session := self._session) and session.has_jobs),
        }
        with self._swapping:
            if kept := self._kept:
                engine = kept[1][0].engine
                vitals |= {"memory": engine.memory(), "advice": engine.advice}
        return vitals

    def _ask_for_base(self, client: CouchDBClient, sha256: str) -> BaseFiles:
        self._heartbeater.announce(wants_base=sha256)
        since, where = BEGINNING, {"_id": [BaseFiles.id_for(sha256)]}
        while True:
            self._heartbeater.require_term(client.database)
            found, since = client.changes(BaseFiles, client.database, since, WAIT_SECONDS, where)
            if found:
                return found[0]
