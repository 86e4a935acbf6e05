"""A pool's agents compute with weights that never change: for `--pool`, and as a teacher."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path

from cloud_agents.checkpoints.folder import last_term
from cloud_agents.checkpoints.state import RunState
from cloud_agents.checkpoints.term import Term
from cloud_agents.config import Settings
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import DeposedError
from cloud_agents.inference.batches import PLAIN, Backend, BatchQueue, Compute
from cloud_agents.inference.model import InferenceModel
from cloud_agents.jobs import Params, Run
from cloud_agents.launch.running import announced
from cloud_agents.launch.services import Services, with_agent_threads
from cloud_agents.pool.discovery import standing_pool
from cloud_agents.pool.progress import Phase
from cloud_agents.reporting.progress_writer import ProgressWriter
from cloud_agents.scheduler.future import Future
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.system.clock import Halt
from cloud_agents.system.files import IDENTITY
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.agent_monitor import AgentMonitor, Launch
from cloud_agents.training.areas import Areas
from cloud_agents.training.pool_model import PoolModel
from cloud_agents.training.results import ResultReader
from cloud_agents.training.terms import Candidate, TermSetup
from cloud_agents.transport.vectors import publish_weights
from cloud_agents.work.kinds import Weights

# So many batches are under way for each agent. A slow one's may be far behind the others'.
BATCHES_AN_AGENT = 8
BATCHES_AN_AREA = 1024  # Outputs leave the store only with their area.


def on_the_pool(given: Settings) -> Backend:
    """Take the standing pool if it is up, or else the one that `train` would."""

    @contextmanager
    def backend(opened: InferenceModel, run: Run, folder: Path) -> Iterator[Compute]:
        config = with_agent_threads(given)
        config = config.model_copy(update={"run_name": f"answers of {config.name}"})
        if not config.own_pool_settings and standing_pool():
            config = config.model_copy(update={"pool": True, "output_dir": folder})
        elif not (config.output_dir / IDENTITY).exists():  # A run's own has its invited machines.
            config = config.model_copy(update={"output_dir": folder})
        with announced(folder), closing(Services(config)) as services:
            services.launch()
            claim, store = services.claim(config, folder.name[:8], halt := Halt(services.halt))
            serve = partial(services.serve, opened.source.folders)
            launch = Launch(services.launcher, services.command_to_add_an_agent(), serve)
            setup = TermSetup(run, folder, store, launch, partial(last_term, folder))
            candidate = Candidate(services.lease, claim, halt, alone=services.external is None)

            def compute(batches: BatchQueue) -> None:
                plain = config.model_copy(update=PLAIN)
                term = partial(
                    compute_batches, plain, opened.source, opened.weights, setup, batches
                )
                candidate.lead(setup, term)

            yield compute

    return backend


def compute_batches(
    config: Settings,
    source: ModelSource,
    weights: Callable[[], Flat],
    setup: TermSetup,
    batches: BatchQueue,
    term: Term,
    phases: tuple[Phase, Phase] = ("evaluating", "finished"),
) -> None:
    """Have the agents do the batches that are left. `phases` are those during and after that.

    `config` has the `PLAIN` settings, as nothing is trained.
    """
    scheduler = Scheduler(term.client, term.clock, term.halt, config, lambda *_, **__: None)
    state = RunState(step=batches.done)
    reader = ResultReader(config, source, setup.run, state, term, scheduler)
    named = {
        "current": weights,
        "initial": source.initial_weights,
        "teacher": source.with_its_teacher[-1].initial_weights,
    }

    @cache
    def publish(area: str, which: Weights) -> Params:
        stored = publish_weights(term.client.tensors, area, which, named[which]())
        return Params(version=0, weights=stored)

    with ExitStack() as stack:
        areas = Areas(term, config, source.trained_weights, scheduler.areas_in_use)
        stack.enter_context(closing(areas))
        progress = ProgressWriter(term, scheduler, state, batches.total)
        stack.enter_context(closing(progress))
        stack.callback(term.halt.request, DeposedError("the term is over"))
        areas.drop_earlier_terms()
        scheduler.start(AgentMonitor(setup.launch, source, term, areas).watch)
        progress.on_phase(phases[0])
        progress.start()
        requests, futures = batches.rest(), deque[Future]()
        for number in range(batches.total - batches.done):
            if number % BATCHES_AN_AREA == 0:
                here = partial(publish, areas.for_version(alone=True))
                model = PoolModel(term, scheduler, reader, here("current"), here)
            window = BATCHES_AN_AGENT * max(1, len(scheduler.roster.available()))
            if more := list(islice(requests, max(0, window - len(futures)))):
                futures += model.submit(more)
            batches.finish(reader.read(futures.popleft()))
            progress.add_credit(reader.take_shares())
            state.step = batches.done
        progress.on_phase(phases[1])
