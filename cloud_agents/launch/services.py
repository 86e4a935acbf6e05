"""The pool and this machine's agents, for one run or for the runs of a sweep."""

import shlex
import shutil
import socket
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cloud_agents.agent.options import AgentOptions
from cloud_agents.checkpoints.identity import read_identity
from cloud_agents.config import Settings
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.jobs import LEADER_ID, Leader
from cloud_agents.launch.embedded import embedded_pool
from cloud_agents.launch.ray_agents import RayAgents
from cloud_agents.leadership.lease import Lease
from cloud_agents.pool.accounts import tell_who_sees
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.discovery import admit, standing_pool_for
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system import machine
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.transport.chunks import Chunks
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

    def claim(self, config: Settings, run_id: str, halt: Halt) -> tuple[Leader, Chunks]:
        """Return the leader document that each term of a run fills in, and the run's store."""
        kind, store = RetryPolicy(Clock(), halt).call(choose_store, self.pool, config.tensor_store)
        connection = self.pool.connection
        has_gateway = kind in ("mapped", "gateway") and connection.url.startswith("http")
        leader = Leader(
            id=LEADER_ID,
            term=0,
            holder="nobody",
            run_id=run_id,
            run_name=config.name,
            machine=socket.gethostname(),
            lease_seconds=config.lease_seconds,
            tensor_store=kind,
            gateway_url=(connection.lan_url or connection.url) if has_gateway else None,
        )
        return leader, store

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


def with_agent_threads(config: Settings) -> Settings:
    """Fix the agents' threads, which a run keeps since they change a gradient's last bits."""
    identity = read_identity(config.output_dir)
    threads = identity.agent_threads if identity else machine.agent_threads()
    return config.model_copy(update={"agent_threads": config.agent_threads or threads})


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
