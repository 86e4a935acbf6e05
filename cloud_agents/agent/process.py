"""An agent that has a process to itself."""

import time
from typing import NoReturn

from cloud_agents.agent.agent import Agent
from cloud_agents.agent.options import AgentOptions
from cloud_agents.errors import StoppedError
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from cloud_agents.system import machine
from cloud_agents.system.signals import on_stop_signals


def serve(connection: Connection, options: AgentOptions, id: str | None = None) -> NoReturn:
    """Serve until a signal or an error, and raise it.

    The main thread only waits. In the middle of a backward pass it could not hear a signal.
    """
    machine.keep_freed_memory()
    agent = Agent(Pool.open(connection), options, id=id)
    on_stop_signals(lambda number: agent.halt.request(StoppedError(number)))
    agent.start()
    try:
        while True:
            agent.halt.check()
            time.sleep(0.1)
    finally:
        agent.leave()
