"""A term in which a pool's agents do requests with weights that never change."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import islice

from cloud_agents.checkpoints.state import RunState
from cloud_agents.checkpoints.term import Term
from cloud_agents.config import Settings
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import DeposedError
from cloud_agents.inference.batches import BatchQueue
from cloud_agents.jobs import Params
from cloud_agents.pool.progress import Phase
from cloud_agents.reporting.progress_writer import ProgressWriter
from cloud_agents.scheduler.future import Future
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.agent_monitor import AgentMonitor
from cloud_agents.training.areas import Areas
from cloud_agents.training.pool_model import PoolModel
from cloud_agents.training.results import ResultReader
from cloud_agents.training.terms import Work
from cloud_agents.transport.vectors import publish_weights
from cloud_agents.work.kinds import Weights

# So many batches are under way for each agent. A slow one's may be far behind the others'.
BATCHES_AN_AGENT = 8
BATCHES_AN_AREA = 1024  # Outputs leave the store only with their area.


def compute_batches(
    config: Settings,
    source: ModelSource,
    weights: Callable[[], Flat],
    work: Work,
    batches: BatchQueue,
    term: Term,
    phases: tuple[Phase, Phase] = ("evaluating", "finished"),
) -> None:
    """Have the agents do the batches that are left. `phases` are those during and after that.

    `config` has the `PLAIN` settings, as nothing is trained.
    """
    scheduler = Scheduler(term.client, term.clock, term.halt, config, lambda *_, **__: None)
    state = RunState(step=batches.done)
    reader = ResultReader(config, source, work.run, state, term, scheduler)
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
        scheduler.start(AgentMonitor(work.launch, source, term, areas).watch)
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
