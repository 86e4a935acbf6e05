"""The agent: it serves whoever leads the pool, run after run, until it is halted."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from cloud_agents.agent.base_model import obtain_base
from cloud_agents.agent.options import AgentOptions
from cloud_agents.agent.presence import Presence, agent_id
from cloud_agents.agent.worker import Worker
from cloud_agents.clock import Clock, Halt
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import (
    CloudAgentsError,
    DeposedError,
    DivergedError,
    LoginError,
    MissingError,
    ProtocolError,
    StoppedError,
)
from cloud_agents.jobs import BASE_ID, MAX_TEXT, BaseFiles, Heartbeat, Job, Recipe, Result
from cloud_agents.model import devices
from cloud_agents.model.replica import Replica
from cloud_agents.store.documents import BEGINNING, NOW, Where
from cloud_agents.store.patience import Patience
from cloud_agents.store.pool import Pool

# Work ends a wait at once. This only bounds how late an idle agent notices a halt or a new term.
WAIT_SECONDS = 1.0
FIRST_WAIT_SECONDS = 0.05
# After a job as short as this, the next one's claim is written together with its result.
QUICK_SECONDS = 0.05
NOT_THE_JOBS_FAULT = (DeposedError, LoginError, StoppedError)

Build = Callable[[Recipe, Path | None, torch.device, int], Replica]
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
        self._build = build
        self._client = CouchDBClient(pool, patience=Patience(self._clock, self.halt))
        self.id = id or agent_id(pool.login, options.name, self._clock.nonce())
        heartbeat = Heartbeat(
            id=self.id,
            name=options.name[:MAX_TEXT],
            machine=options.machine[:MAX_TEXT],
            device=devices.hardware(self._device),
            launcher=options.launcher,
        )
        self._presence = Presence(self._client, heartbeat)
        self._kept: tuple[Recipe, Worker] | None = None

    def start(self) -> None:
        """Work in the background. Whatever ends the agent is left in `halt`."""
        self._clock.spawn("heartbeat", self.halt.guard(self._presence.beat))
        self._clock.spawn("agent", self.halt.guard(self._follow))

    def leave(self) -> None:
        """Stop, and hand back any job at once."""
        self.halt.request(StoppedError())
        with suppress(CloudAgentsError):
            self._presence.leave()

    def _follow(self) -> None:
        pause = FIRST_WAIT_SECONDS
        while True:
            self.halt.check()
            if leader := self._presence.look():
                client = CouchDBClient(
                    self._client.pool, term=leader, patience=self._client.patience
                )
                with suppress(DeposedError, MissingError):
                    self._serve(client)
                self.halt.check()
                self._presence.announce(state="idle", serves=None, reason=None, needs_base=False)
                pause = FIRST_WAIT_SECONDS
            self._clock.sleep(pause)
            pause = min(1.2 * pause, WAIT_SECONDS)

    def _serve(self, client: CouchDBClient) -> None:
        log.info("Joining the run %s.", client.term.run_name)
        self._presence.announce(state="loading", serves=client.database)
        try:
            worker = self._prepare(client)
        except (*NOT_THE_JOBS_FAULT, MissingError):
            raise
        except Exception as error:
            log.warning("Staying out of this run: %s", _describe(error))
            self._presence.announce(state="unfit", reason=_describe(error), needs_base=False)
            while True:
                self._check_term(client)
                self._clock.sleep(WAIT_SECONDS)
        self._work(worker, client)

    def _work(self, worker: Worker, client: CouchDBClient) -> None:
        # Nothing is offered to us before we say that we are ready, and a run's history is long.
        since, seconds = client.changes(Job, client.database, NOW, 0)[1], QUICK_SECONDS
        self._check_term(client)
        self._presence.announce(state="ready", needs_base=False)
        offers: Where = {"status": ["pending"], "offered_to": [self.id, None]}
        # CouchDB's wait never ends while others keep it busy, unless something matches.
        versions: Where = {"job_type": ["model_update"]}
        while True:
            jobs, since = client.changes(
                Job, client.database, since, WAIT_SECONDS, offers, versions
            )
            if not jobs:
                self._presence.look()
            for job in sorted((job for job in jobs if job.status == "pending"), key=lambda j: j.id):
                self._check_term(client)
                quick = job.offered_to == self.id and seconds < QUICK_SECONDS
                if claimed := client.claim_job(job, self.id, quick=quick):
                    began = self._clock.now()
                    result = self._attempt(worker, claimed, client)
                    seconds = self._clock.now() - began
                    client.finish_job(claimed, result)
            self._check_term(client)

    def _prepare(self, client: CouchDBClient) -> Worker:
        run, tensors, advance = client.get_run(), client.tensors, self._presence.advance
        if self._kept and self._kept[0] == run.recipe:
            self._kept[1].replica.begin_run()
            return self._kept[1]
        self._kept = None  # Two models may not fit.
        devices.require_room(run, self._device)
        base = obtain_base(
            run.recipe, self._options, lambda: self._ask_for_base(client), tensors, advance
        )
        replica = self._build(run.recipe, base, self._device, self._options.threads)
        if list(replica.weights.layout.items()) != list(run.layout.items()):
            raise ProtocolError(
                f"with {replica.profile.libraries} the model has other tensors than the "
                "coordinator's. Install the versions that it has."
            )
        self._kept = run.recipe, Worker(replica, advance)
        return self._kept[1]

    def _ask_for_base(self, client: CouchDBClient) -> BaseFiles:
        self._presence.announce(needs_base=True)
        since, where = BEGINNING, {"_id": [BASE_ID]}
        while True:
            self._check_term(client)
            found, since = client.changes(BaseFiles, client.database, since, WAIT_SECONDS, where)
            if found:
                return found[0]

    def _attempt(self, worker: Worker, job: Job, client: CouchDBClient) -> Result:
        try:
            return worker.perform(job, client.tensors)
        except NOT_THE_JOBS_FAULT:
            raise
        except Exception as error:
            self._check_term(client)
            log.warning("%s failed: %s", job.id, _describe(error))
            return Result(error=_describe(error), diverged=isinstance(error, DivergedError))

    def _check_term(self, client: CouchDBClient) -> None:
        self.halt.check()
        leader = self._presence.leader
        if leader is None or leader.database != client.database:
            raise DeposedError("the term is over")


def _describe(error: Exception) -> str:
    kind = "" if isinstance(error, CloudAgentsError) else f"{type(error).__name__}: "
    return f"{kind}{error}"[:MAX_TEXT]
