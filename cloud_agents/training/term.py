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
from cloud_agents.config import Settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import DeposedError
from cloud_agents.jobs import PROTOCOL, RUN_ID, Run
from cloud_agents.leadership.retention import drop_old_databases
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.scheduler.attempts import Attempts
from cloud_agents.scheduler.audit import Auditor
from cloud_agents.scheduler.roster import Note, Roster
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.training.agent_monitor import AgentMonitor, Launch, offer_base
from cloud_agents.training.areas import Areas
from cloud_agents.training.evaluation import Evaluator
from cloud_agents.training.events import (
    EventLog,
    Events,
    Journals,
    Listener,
    Stopwatch,
    reference_memo,
)
from cloud_agents.training.job_builder import JobBuilder
from cloud_agents.training.models import PoolModel
from cloud_agents.training.modes import AsyncMode, Mode, Rounds, SyncMode
from cloud_agents.training.plan import Plan, inner_optimizer
from cloud_agents.training.reducer import Reducer
from cloud_agents.training.results import Referee, ResultReader
from cloud_agents.training.saver import Exporter, Saver, Summary, starting_state
from cloud_agents.training.trainer import Trainer
from cloud_agents.training.weights import MasterWeights, Publisher
from cloud_agents.transport.chunks import Chunks
from cloud_agents.transport.codecs import CODECS
from cloud_agents.transport.tensors import Tensors

log = logging.getLogger(__name__)


class Term(NamedTuple):
    """A term is a hold on the pool and on the output folder. Its `halt` ends all of its threads."""

    client: CouchDBClient
    folder: TermFolder
    clock: Clock
    halt: Halt


Reports = Callable[[Term, Scheduler, RunState], AbstractContextManager[Sequence[Listener]]]


def run_document(config: Settings, source: ModelSource, steps: int = 1) -> Run:
    return Run(
        id=RUN_ID,
        protocol=PROTOCOL,
        recipe=source.recipe,
        layout=source.layout,
        objective=config.objective,
        options=config.objective_options,
        generates=config.generates,
        frozen_weights=source.frozen_weights,
        quantised_weights=source.quantised_weights,
        codec=config.compression,
        inner=inner_optimizer(config, steps),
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

    def describe(self, client: CouchDBClient) -> None:
        """Make the term's database, with all that an agent needs before its first job."""
        run = run_document(self.config, self.fingerprint.source, self.plan.steps)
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
        events = Events(plan, self.fingerprint.schedule, stopwatch)
        areas = Areas(tensors, client.pool, client.term, config, len(weights.masters), clock, halt)
        with ExitStack() as stack:
            note = stack.enter_context(closing(EventLog(folder, state, stopwatch))).note
            scheduler = self._scheduler(term, tensors, areas, state, note)
            journals = Journals(folder, state, scheduler.roster, with_answers=config.generates)
            stack.enter_context(closing(journals))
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

            builder = JobBuilder(
                tensors, clock, CODECS[config.compression].size(len(weights.masters))
            )
            reader = self._reader(term, tensors, scheduler, state)
            publisher = Publisher(weights, plan, state, tensors, areas, scheduler)
            reference = publisher.publish_reference
            model_at = partial(PoolModel, builder, scheduler, reader, reference, state, events)
            source = plan.source(stack.enter_context(reference_memo(folder, state)))
            rounds = Rounds(plan, source, builder, model_at, events)
            mode: Mode
            if config.mode == "async":
                mode = AsyncMode(config, state, rounds, reader, scheduler)
            else:
                overlap, previous = config.overlaps_rounds, publisher.publish_previous()
                mode = SyncMode(rounds, reader, overlap=overlap, previous=previous)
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
            evaluator = Evaluator(rounds, state)
            reducer = Reducer(weights.masters.layout, plan.objective)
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
        source = self.fingerprint.source
        referee = Referee(codec, partial(source.replica, *on_cpu), bool(config.lora))
        auditor = partial(
            Auditor, config.audit_fraction, term.clock, scheduler.set_aside, state.end_exactness
        )
        version_of = term.client.get_version
        return ResultReader(scheduler, tensors, auditor, referee, version_of, source.vocab_size)
