"""The pool and this machine's agents, for one run or for the runs of a sweep."""

import shlex
import shutil
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cloud_agents.agent.options import AgentOptions
from cloud_agents.config import Settings
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.launch.embedded import embedded_pool
from cloud_agents.launch.ray_agents import RayAgents
from cloud_agents.leadership.lease import Lease
from cloud_agents.pool.accounts import tell_who_sees
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.finding import admit, standing_pool_for
from cloud_agents.pool.pool import Pool
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.transport.stores import choose_store

PROGRAM = "cloud-agents"


class Services:
    """Each starts when it is first needed, and all end on `close`. A failure goes to `halt`."""

    def __init__(self, config: Settings) -> None:
        self.config, self.halt = config, Halt()
        self.standing = standing_pool_for(config, of_run=True)
        self.external = _checked(config) if config.couchdb_url else self.standing
        count = None if config.agents == "auto" else config.agents
        has_agents = count != 0 and (count or not config.couchdb_url or config.ray_address)
        self.launcher = Clock().nonce() if has_agents else None
        self._count, self._stack, self._is_serving = count, ExitStack(), False
        self._agents: RayAgents | None = None

    def launch(self) -> None:
        """Start Ray, whose agents import torch while the coordinator does."""
        if self.launcher and not self._agents:
            self._agents = RayAgents(self._count, self._options, self.config.ray_address, self.halt)

    @cached_property
    def pool(self) -> Pool:
        if self.standing:
            tell_who_sees(self.standing)
            admit(self.config.output_dir)
        connection = self.external or self._stack.enter_context(
            embedded_pool(self.config, self.halt)
        )
        return self._stack.enter_context(closing(Pool.open(connection)))

    @cached_property
    def lease(self) -> Lease:
        """Return the hold on the pool, which the runs of a sweep hand on to each other."""
        return Lease(self.pool, Clock())

    def release(self) -> None:
        if "lease" in vars(self):
            self.lease.release()

    def serve(self, model_folders: tuple[Path, ...]) -> None:
        """Have this machine's agents serve the pool from now on."""
        self.launch()
        if self._agents and not self._is_serving:
            self._is_serving = True
            options = replace(self._options, model_folders=model_folders, launcher=self.launcher)
            self._agents.serve(self.pool.connection, options)

    def command_to_add_an_agent(self) -> str:
        place = [] if self.external else [f"output_dir={self.config.output_dir}"]
        return shlex.join([program(), "agent", *place])

    def close(self) -> None:
        with self._stack:
            self.release()
            if self._agents:  # They go before the database does.
                self._agents.close()

    @property
    def _options(self) -> AgentOptions:
        config = self.config
        return AgentOptions(
            device=config.agent_device,
            threads=config.agent_threads or 1,
            memory_gb=config.agent_memory_gb,
            trust_remote_code=config.trust_remote_code,
            group=GroupOptions(config.agent_devices, config.agent_parallel),
        )


def program() -> str:
    """Return the command as the user can type it. The scripts do not put it on the PATH."""
    beside_python = shutil.which(PROGRAM, path=Path(sys.executable).parent)
    return PROGRAM if shutil.which(PROGRAM) else beside_python or PROGRAM


def _checked(config: Settings) -> Connection:
    """Return the connection, or fail now on a wrong one. Later, an outage is waited out."""
    with closing(Pool.open(Connection.external(config))) as pool:
        pool.require_admin()
        choose_store(pool, config.tensor_store)[1].areas(pool.name)
    return pool.connection
