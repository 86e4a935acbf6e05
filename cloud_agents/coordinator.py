"""The coordinator: it wires a run together, and trains until the run is over."""

if __name__ == "__main__":
    import sys

    from cloud_agents.cli import main

    main(["train", *sys.argv[1:]])

import asyncio
import logging
import shlex
import shutil
import socket
import sys
import textwrap
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cloud_agents import machine
from cloud_agents.agent.options import AgentOptions
from cloud_agents.checkpoints.folder import SUMMARY
from cloud_agents.checkpoints.identity import Identity, establish, read_identity
from cloud_agents.clock import Clock, Halt
from cloud_agents.config import Settings, load_settings
from cloud_agents.config.loader import ConfigSource, Overrides
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.errors import CloudAgentsError, DiskError, StoppedError, explaining_the_system
from cloud_agents.jobs import LEADER_ID, Leader, TensorStoreKind
from cloud_agents.launch.embedded import embedded_pool
from cloud_agents.launch.ray_agents import RayAgents
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.reporting.console import Display, display
from cloud_agents.signals import BROKEN_PIPE
from cloud_agents.transport.stores import choose_store

if TYPE_CHECKING:
    from cloud_agents.training.loading import LoadedRun

__all__ = ["Coordinator"]

PROGRAM = "cloud-agents"

log = logging.getLogger("cloud_agents.coordinator")


class Coordinator:
    """Trains one run. `config` is a YAML file, a mapping or `Settings`, or else the environment.

    `loaded` is set once the run has begun, and `stop` would save it.
    """

    def __init__(self, config: ConfigSource = None) -> None:
        self._source = config
        self._halt = Halt()
        self.loaded: LoadedRun | None = None

    async def coordinate_training(self, overrides: Overrides = ()) -> dict[str, Any]:
        """Run `train` in a thread. Cancelling it saves a checkpoint and stops the run."""
        run = asyncio.ensure_future(asyncio.to_thread(self.train, overrides))
        try:
            return await asyncio.shield(run)
        except asyncio.CancelledError:
            self.stop()
            with suppress(CloudAgentsError):
                await run
            raise

    def train(self, overrides: Overrides = ()) -> dict[str, Any]:
        """Train or resume, and return what `summary.json` holds."""
        self.loaded = None
        try:
            on_lost = partial(self.stop, BROKEN_PIPE)
            with explaining_the_system(), display(on_lost) as shown, ExitStack() as stack:
                return self._train(load_settings(self._source, overrides), shown, stack)
        finally:
            self._halt = Halt()

    def stop(self, signal_number: int = 2) -> None:
        """Have `train` save a checkpoint and raise `StoppedError`. Any thread may call this."""
        self._halt.request(StoppedError(signal_number))

    def _train(self, config: Settings, shown: Display, stack: ExitStack) -> dict[str, Any]:
        root, clock = config.output_dir, Clock()
        identity = read_identity(root) or Identity(
            run_id=clock.nonce(), agent_threads=config.agent_threads or machine.agent_threads()
        )
        threads = config.agent_threads or identity.agent_threads
        config = config.model_copy(update={"agent_threads": threads})
        external = _checked(config) if config.couchdb_url else None
        # The agents import torch while we do, unless the run looks finished.
        agents = None if (root / SUMMARY).exists() else self._launch(config, stack)

        from cloud_agents.checkpoints.base import keep_base
        from cloud_agents.checkpoints.export import export_run
        from cloud_agents.reporting.reports import reports
        from cloud_agents.training.agent_monitor import Launch
        from cloud_agents.training.leader import lead
        from cloud_agents.training.loading import load_run
        from cloud_agents.training.preflight import preflight
        from cloud_agents.training.term import TermRunner

        plan, fingerprint, tokenizer = loaded = load_run(config, shown.tokenising)
        if summary := preflight(config, plan, fingerprint):
            with suppress(DiskError):  # Version 0.1.0 kept none, and a later export needs it.
                keep_base(config, fingerprint.source)
            self.loaded = loaded
            return summary
        for note in plan.corpus.notes:
            log.warning("%s", textwrap.shorten(note, 300, placeholder=" ... (--dry-run lists all)"))
        agents = agents or self._launch(config, stack)
        identity = establish(root, identity)
        keep_base(config, fingerprint.source)
        connection = external or stack.enter_context(embedded_pool(config, self._halt))
        pool = stack.enter_context(closing(Pool.open(connection)))
        launcher = clock.nonce() if agents else None
        if agents:
            stack.callback(agents.close)  # They go before the database does.
            options = AgentOptions(
                threads=threads,
                trust_remote_code=config.trust_remote_code,
                model_folder=fingerprint.source.folder,
                launcher=launcher,
                group=GroupOptions(config.agent_devices, config.agent_parallel),
            )
            agents.serve(connection, options)

        kind, store = RetryPolicy(clock, self._halt).call(choose_store, pool, config.tensor_store)
        place = [] if external else [f"output_dir={root}"]
        runner = TermRunner(
            config,
            plan,
            fingerprint,
            store,
            export=partial(export_run, fingerprint, tokenizer),
            launch=Launch(launcher, shlex.join([_program(), "agent", *place])),
            reports=partial(reports, config, plan.steps, shown),
        )
        self.loaded, claim = loaded, _claim(config, identity.run_id, connection, kind)
        return lead(runner, pool, claim, clock, self._halt, alone=external is None)

    def _launch(self, config: Settings, stack: ExitStack) -> RayAgents | None:
        count = None if config.agents == "auto" else config.agents
        if count == 0 or (count is None and config.couchdb_url and not config.ray_address):
            return None
        agents = RayAgents(
            count, config.agent_threads or 1, config.ray_address, self._halt, config.agent_devices
        )
        return stack.enter_context(closing(agents))


def _program() -> str:
    """Return the command as the user can type it. The scripts do not put it on the PATH."""
    beside_python = shutil.which(PROGRAM, path=Path(sys.executable).parent)
    return PROGRAM if shutil.which(PROGRAM) else beside_python or PROGRAM


def _claim(config: Settings, run_id: str, connection: Connection, store: TensorStoreKind) -> Leader:
    """Return the leader document that each term fills in."""
    has_gateway = store in ("mapped", "gateway") and connection.url.startswith("http")
    return Leader(
        id=LEADER_ID,
        term=0,
        holder="nobody",
        run_id=run_id,
        run_name=config.name,
        machine=socket.gethostname(),
        lease_seconds=config.lease_seconds,
        tensor_store=store,
        gateway_url=(connection.lan_url or connection.url) if has_gateway else None,
    )


def _checked(config: Settings) -> Connection:
    """Return the connection, or fail now on a wrong one. Later, an outage is waited out."""
    with closing(Pool.open(Connection.external(config))) as pool:
        pool.require_admin()
        choose_store(pool, config.tensor_store)[1].areas(pool.name)
    return pool.connection
