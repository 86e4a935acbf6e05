"""An agent as a Ray actor."""

import importlib
import os
import socket
from typing import Any

from cloud_agents.agent.options import AgentOptions
from cloud_agents.errors import CloudAgentsError, StoppedError
from cloud_agents.libraries import importing, quieten
from cloud_agents.pool.connection import Connection

SLOW_IMPORTS = ("cloud_agents.agent.process", "transformers.modeling_utils", "peft")


class AgentActor:
    def __init__(self) -> None:
        """Imports take seconds, and are done here while the coordinator reads the data."""
        quieten()
        with importing():
            for name in SLOW_IMPORTS:
                importlib.import_module(name)

    def serve(
        self, connection: dict[str, Any], options: dict[str, Any], id: str
    ) -> tuple[str, int]:
        """Returns only with an error that a restart would not mend."""
        from cloud_agents.agent.process import serve

        here = AgentOptions.from_json(options | {"machine": socket.gethostname()})
        try:
            serve(Connection(**connection), here, id)
        except StoppedError:
            os._exit(0)  # Ray restarts an actor only when its process is gone.
        except CloudAgentsError as error:
            return str(error), error.exit_status
