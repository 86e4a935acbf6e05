"""`--pool`: a pool's agents evaluate a model or generate with it, in turn with the runs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from cloud_agents.checkpoints.folder import last_term
from cloud_agents.config import Settings
from cloud_agents.coordinator import claim_of, with_agent_threads
from cloud_agents.inference.batches import PLAIN, Backend, BatchQueue, Compute
from cloud_agents.inference.opening import Opened
from cloud_agents.jobs import Run
from cloud_agents.launch.running import announced
from cloud_agents.launch.services import Services
from cloud_agents.pool.finding import standing_pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.pool_batches import compute_batches
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.system.files import IDENTITY
from cloud_agents.training.agent_monitor import Launch
from cloud_agents.training.terms import Work, lead
from cloud_agents.transport.stores import choose_store


def on_the_pool(given: Settings) -> Backend:
    """Take the standing pool if it is up, or else the one that `train` would."""

    @contextmanager
    def backend(opened: Opened, run: Run, folder: Path) -> Iterator[Compute]:
        config = with_agent_threads(given)
        config = config.model_copy(update={"run_name": f"answers of {config.name}"})
        if not config.own_pool_settings and standing_pool():
            config = config.model_copy(update={"pool": True, "output_dir": folder})
        elif not (config.output_dir / IDENTITY).exists():  # A run's own has its invited machines.
            config = config.model_copy(update={"output_dir": folder})
        with announced(folder), closing(Services(config)) as services:
            services.launch()
            halt, pool = Halt(services.halt), services.pool
            kind, store = RetryPolicy(Clock(), halt).call(choose_store, pool, config.tensor_store)
            serve = partial(services.serve, opened.source.folders)
            launch = Launch(services.launcher, services.command_to_add_an_agent(), serve)
            work = Work(run, folder, store, launch, partial(last_term, folder))
            claim = claim_of(config, folder.name[:8], pool.connection, kind)

            def compute(batches: BatchQueue) -> None:
                plain = config.model_copy(update=PLAIN)
                term = partial(compute_batches, plain, opened.source, opened.weights, work, batches)
                lead(work, term, services.lease, claim, halt, alone=services.external is None)

            yield compute

    return backend
