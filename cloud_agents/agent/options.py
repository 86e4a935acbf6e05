"""What an agent's owner or launcher decides. None of it ever comes from the pool."""

import socket
from dataclasses import dataclass, field
from datetime import time
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.system.machine import agent_threads

Hours = tuple[time, time]


@dataclass(frozen=True)
class AgentOptions:
    name: str = field(default_factory=socket.gethostname)
    machine: str = field(default_factory=socket.gethostname)
    device: str = "auto"
    threads: int = field(default_factory=agent_threads)
    memory_gb: float | None = None
    sharers: int = 1  # So many agents were launched on its device.
    trust_remote_code: bool = False
    model_folders: tuple[Path, ...] = ()
    launcher: str | None = None
    group: GroupOptions = field(default_factory=GroupOptions)
    shard_dir: Path | None = None
    shard_bytes: int | None = None
    hours: Hours | None = None
    when_idle: bool = False
    keep_seconds: float = 30  # An idle agent holds its model so long, for a run that needs it too.

    def as_json(self) -> dict[str, Any]:
        return dict(TypeAdapter(AgentOptions).dump_python(self, mode="json"))

    @staticmethod
    def from_json(values: dict[str, Any]) -> "AgentOptions":
        return TypeAdapter(AgentOptions).validate_python(values)
