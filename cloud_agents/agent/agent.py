"""The agent: it serves whoever leads the pool, run after run, until it is halted."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cloud_agents.agent.base_model import obtain_base
from cloud_agents.agent.heartbeat import Heartbeater, ProgressCounter, agent_id
from cloud_agents.agent.holder import Holder
from cloud_agents.agent.options import AgentOptions
from cloud_agents.agent.session import NOT_THE_JOBS_FAULT, WAIT_SECONDS, TermSession, describe
from cloud_agents.agent.worker import Worker
from cloud_agents.checkpoints.shards.disk import ShardDisk
from cloud_agents.clock import Clock, Halt
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.engine import devices
from cloud_agents.engine.engine import Engine
from cloud_agents.engine.parallel.group import Groups
from cloud_agents.engine.replica import Replica
from cloud_agents.errors import (
    CloudAgentsError,
    DeposedError,
    MissingError,
    ProtocolError,
    StoppedError,
)
from cloud_agents.jobs import BASE_ID, MAX_TEXT, BaseFiles, Heartbeat, Recipe, Run
from cloud_agents.pool.documents import BEGINNING
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy

FIRST_WAIT_SECONDS = 0.05

Build = Callable[[Recipe, Path | None, torch.device, int], Engine]
log = logging.getLogger(__name__)


class Agent:
    def __init__(
        self,
        pool: Pool,
        options: AgentOptions,
        clock: Clock | None = None,
        build: Build = Replica.build,
        id: str | None = None,
    ) -> None:
        self.halt = Halt()
        self._clock = clock or Clock()
        self._options = options
        self._device = devices.choose_device(options.device)
        self._build, self._counter = build, ProgressCounter()
        group = options.group
        self._groups = Groups(group, self._device, options.threads) if group.is_group else None
        self._client = CouchDBClient(pool, patience=RetryPolicy(self._clock, self.halt))
        self.id = id or agent_id(pool.login, options.name, self._clock.nonce())
        heartbeat = Heartbeat(
            id=self.id,
            name=options.name[:MAX_TEXT],
            machine=options.machine[:MAX_TEXT],
            device=f"{group.devices} x " * (group.devices > 1) + devices.hardware(self._device),
            launcher=options.launcher,
        )
        self._heartbeater = Heartbeater(self._client, heartbeat, self._vitals)
        self._kept: tuple[object, Worker] | None = None
        self._holder = None
        if options.shard_dir:
            disk = ShardDisk(options.shard_dir, options.shard_bytes)
            self._holder = Holder(disk, self._client, self._heartbeater)

    def start(self) -> None:
        """Work in the background. Whatever ends the agent is left in `halt`."""
        self._clock.spawn("heartbeat", self.halt.guard(self._heartbeater.beat))
        self._clock.spawn("agent", self.halt.guard(self._follow))
        if self._holder:
            self._clock.spawn("holder", self.halt.guard(self._holder.hold))

    def leave(self) -> None:
        """Stop, and hand back any job at once."""
        self.halt.request(StoppedError())
        with suppress(CloudAgentsError):
            self._heartbeater.leave()
        if self._groups:
            self._groups.close()

    def _follow(self) -> None:
        pause = FIRST_WAIT_SECONDS
        while True:
            self.halt.check()
            if leader := self._heartbeater.look():
                client = CouchDBClient(
                    self._client.pool, term=leader, patience=self._client.patience
                )
                with suppress(DeposedError, MissingError):
                    self._serve(client)
                self.halt.check()
                log.info("Done with the run %s for now. Waiting for a run.", leader.run_name)
                self._heartbeater.announce(state="idle", serves=None, reason=None, needs_base=False)
                pause = FIRST_WAIT_SECONDS
            self._clock.sleep(pause)
            pause = min(1.2 * pause, WAIT_SECONDS)

    def _serve(self, client: CouchDBClient) -> None:
        log.info("Joining the run %s.", client.term.run_name)
        self._heartbeater.announce(state="loading", serves=client.database)
        run = client.get_run()
        try:
            worker = self._prepare(run, client)
        except (*NOT_THE_JOBS_FAULT, MissingError):
            raise
        except Exception as error:
            log.warning("Staying out of this run: %s", describe(error))
            self._heartbeater.announce(state="unfit", reason=describe(error), needs_base=False)
            while True:
                self._heartbeater.require_term(client.database)
                self._clock.sleep(WAIT_SECONDS)
        TermSession(self._heartbeater, worker, run, client).work()

    def _prepare(self, run: Run, client: CouchDBClient) -> Worker:
        tensors = client.tensors  # Fails now if this machine lacks the run's store.
        if self._groups:
            needs: object = run.recipe, self._groups.choose(run)
        else:
            needs = run.recipe
            devices.require_room(devices.memory_needed(run, self._device), self._device)
        if self._kept and self._kept[0] == needs:
            self._kept[1].engine.begin_run()
            return self._kept[1]
        self._kept = None  # Two models may not fit.
        ask = partial(self._ask_for_base, client)
        base = obtain_base(run.recipe, self._options, ask, tensors, self._counter)
        worker = Worker(partial(self._engine, run, base), self._counter)
        if list(worker.engine.weights.layout.items()) != list(run.layout.items()):
            raise ProtocolError(
                f"with {worker.engine.profile.libraries} the model has other tensors than the "
                "coordinator's. Install the versions that it has."
            )
        worker.engine.begin_run()
        self._kept = needs, worker
        return worker

    def _engine(self, run: Run, base: Path | None) -> Engine:
        if self._groups:
            return self._groups.build(run, base)
        return self._build(run.recipe, base, self._device, self._options.threads)

    def _vitals(self) -> dict[str, Any]:
        """What each heartbeat reads anew."""
        vitals: dict[str, Any] = {
            "progress": self._counter.count,
            "download": self._counter.download,
        }
        if kept := self._kept:
            vitals |= {"memory": kept[1].engine.memory(), "advice": kept[1].engine.advice}
        return vitals

    def _ask_for_base(self, client: CouchDBClient) -> BaseFiles:
        self._heartbeater.announce(needs_base=True)
        since, where = BEGINNING, {"_id": [BASE_ID]}
        while True:
            self._heartbeater.require_term(client.database)
            found, since = client.changes(BaseFiles, client.database, since, WAIT_SECONDS, where)
            if found:
                return found[0]
