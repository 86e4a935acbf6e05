"""What an agent's owner or launcher decides. None of it ever comes from the pool."""

import socket
from dataclasses import dataclass, field
from pathlib import Path

from cloud_agents.machine import agent_threads


@dataclass(frozen=True)
class AgentOptions:
    name: str = field(default_factory=socket.gethostname)
    machine: str = field(default_factory=socket.gethostname)
    device: str = "auto"
    threads: int = field(default_factory=agent_threads)
    trust_remote_code: bool = False
    model_folder: Path | None = None
    launcher: str | None = None
