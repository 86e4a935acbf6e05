"""One term's parts, put together. Each is handed what it needs, and none knows this file."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.shards.files import run_key
from cloud_agents.checkpoints.shards.replicator import Replicator
from cloud_agents.checkpoints.shards.restore import Restorer
from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.clock import Clock, Halt
from cloud_agents.config import Settings
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import DeposedError
from cloud_agents.jobs import PROTOCOL, RUN_ID, Run
from cloud_agents.pool.client import PoolClient
from cloud_agents.pool.retention import drop_old_databases
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.scheduler.attempts import Attempts
from cloud_agents.scheduler.audit import Auditor
from cloud_agents.scheduler.roster import Note, Roster
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.agent_monitor import AgentMonitor, Launch, offer_base
from cloud_agents.training.areas import Areas
from cloud_agents.training.evaluation import Evaluator
from cloud_agents.training.events import EventLog, Events, Journals, Listener, Stopwatch
from cloud_agents.training.modes import AsyncMode, JobBuilder, Mode, SyncMode
from cloud_agents.training.plan import Plan
from cloud_agents.training.reducer import Reducer, Referee, ResultReader
from cloud_agents.training.saver import Exporter, Saver, Summary, starting_state
from cloud_agents.training.trainer import Trainer
from cloud_agents.training.weights import MasterWeights, Publisher
from cloud_agents.transport.chunks import Chunks
from cloud_agents.transport.codecs import CODECS
from cloud_agents.transport.tensors import Tensors

log = logging.getLogger(__name__)


class Term(NamedTuple):
    """A term is a hold on the pool and on the output folder. Its `halt` ends all of its threads."""

    client: PoolClient
    folder: TermFolder
    clock: Clock
    halt: Halt


Reports = Callable[[Term, Scheduler, RunState], AbstractContextManager[Sequence[Listener]]]


def run_document(config: Settings, plan: Plan, source: ModelSource) -> Run:
    return Run(
        id=RUN_ID,
        protocol=PROTOCOL,
        recipe=source.recipe,
        layout=source.layout,
        objective=plan.objective.name,
        frozen_weights=source.frozen_weights,
        codec=config.compression,
        inner=plan.inner,
    )


@dataclass(frozen=True)
class TermRunner:
    """Runs any term of one run. `reports` gives the listeners that show it to the user."""

    config: Settings
    plan: Plan
    fingerprint: RunFingerprint
    store: Chunks
    export: Exporter
    launch: Launch
    reports: Reports

    def describe(self, client: PoolClient) -> None:
        """Make the term's database, with all that an agent needs before its first job."""
        run = run_document(self.config, self.plan, self.fingerprint.source)
        client.create_database(client.database, "jobs")
        client.add(client.database, [run])
        drop_old_databases(client)
        if link := client.pool.link_to_jobs(client.database):
            log.info("The jobs are at %s", link)

    def run(self, term: Term) -> Summary:
        config, plan, (client, folder, clock, halt) = self.config, self.plan, term
        tensors = Tensors(self.store, RetryPolicy(clock, halt))
        checkpoints = CheckpointStore(folder.root)
        state, weights, replicator = self._resume(term, tensors, checkpoints)
        stopwatch = Stopwatch(clock, state.seconds)
        events = Events(plan.objective, self.fingerprint.schedule, stopwatch)
        areas = Areas(tensors, client.pool, client.term, config, len(weights.masters), clock, halt)
        with ExitStack() as stack:
            note = stack.enter_context(closing(EventLog(folder, state, stopwatch))).note
            scheduler = self._scheduler(term, tensors, areas, state, note)
            journals = stack.enter_context(closing(Journals(folder, state, scheduler.roster)))
            if state.step:
                note("resumed")
            events.listeners += [
                journals,
                *stack.enter_context(self.reports(term, scheduler, state)),
            ]
            stack.enter_context(weights.fitting_threads())
            stack.callback(areas.close, Tensors(self.store, RetryPolicy(clock, seconds=0)))
            stack.callback(halt.request, DeposedError("the term is over"))
            areas.drop_earlier_terms()
            scheduler.start()
            if replicator:
                replicator.start(checkpoints.by_step().get(state.step))

            result_bytes = CODECS[config.compression].size(len(weights.masters))
            builder = JobBuilder(tensors, clock, plan.objective, config.batch_size, result_bytes)
            reader = self._reader(term, tensors, scheduler, state)
            publisher = Publisher(weights, plan, state, tensors, areas, scheduler)
            mode: Mode
            if config.mode == "async":
                mode = AsyncMode(config, plan, state, builder, reader, scheduler)
            else:
                overlap, previous = config.overlaps_rounds, publisher.publish_previous()
                mode = SyncMode(plan, builder, reader, overlap=overlap, previous=previous)
            saver = Saver(
                config=config,
                plan=plan,
                fingerprint=self.fingerprint,
                state=state,
                weights=weights,
                folder=folder,
                checkpoints=checkpoints,
                export=self.export,
                replicator=replicator,
                stopwatch=stopwatch,
                events=events,
            )
            evaluator = Evaluator(config, plan, state, builder, scheduler, events)
            reducer = Reducer(weights.masters.layout)
            return Trainer(
                plan, state, mode, scheduler, reducer, weights, publisher, evaluator, saver, events
            ).run()

    def _resume(
        self, term: Term, tensors: Tensors, checkpoints: CheckpointStore
    ) -> tuple[RunState, MasterWeights, Replicator | None]:
        """Load the newest checkpoint. A folder that has none first gets the holders' newest."""
        config, fingerprint, (client, folder, clock, halt) = self.config, self.fingerprint, term
        checkpoint, replicator = checkpoints.newest(), None
        if config.checkpoint_replicas:
            if checkpoint is None:
                Restorer(client, tensors, clock, halt, config, fingerprint, folder).restore(
                    checkpoints
                )
                checkpoint = checkpoints.newest()
            key = run_key(config.name, fingerprint)
            replicator = Replicator(client, tensors, clock, halt, config, key)
        if checkpoint is None:
            checkpoints.require_none()
        state = starting_state(checkpoint, folder.root, self.plan, fingerprint)
        weights = MasterWeights(config, fingerprint, checkpoint)
        return state, weights, replicator

    def _scheduler(
        self, term: Term, tensors: Tensors, areas: Areas, state: RunState, note: Note
    ) -> Scheduler:
        config, (client, _, clock, halt) = self.config, term
        source = self.fingerprint.source
        sending = halt.guard(partial(offer_base, source, client, tensors, areas, clock, halt))
        monitor = AgentMonitor(
            config.jobs_per_step, self.launch, partial(clock.spawn, "base", sending)
        )
        roster = Roster(client.database, config.lease_seconds, note)
        attempts = Attempts(client, roster, config.job_timeout, state, note)
        return Scheduler(client, clock, halt, roster, attempts, note, areas.exists, monitor.watch)

    def _reader(
        self, term: Term, tensors: Tensors, scheduler: Scheduler, state: RunState
    ) -> ResultReader:
        config, plan, codec = self.config, self.plan, CODECS[self.config.compression]
        on_cpu = torch.device("cpu"), config.agent_threads or 1, plan.objective
        referee = Referee(plan, codec, partial(self.fingerprint.source.replica, *on_cpu))
        auditor = Auditor(
            config.audit_fraction, term.clock, scheduler.set_aside, state.end_exactness
        )
        version_of, local = term.client.get_version, config.mode == "local"
        return ResultReader(
            scheduler, tensors, codec, auditor, referee, version_of, local_steps=local
        )
