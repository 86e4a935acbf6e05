"""What an agent computes with: a model on one device, or on a group of them."""

from collections.abc import Callable
from typing import Protocol

from cloud_agents.engine.batch import Task
from cloud_agents.jobs import Memory, Outcome, Profile
from cloud_agents.tensor_ops import Vector


class Engine(Protocol):
    @property
    def profile(self) -> Profile: ...

    @property
    def weights(self) -> Vector: ...

    @property
    def gradients(self) -> Vector: ...

    @property
    def advice(self) -> str | None:
        """A better setting for this agent, if it knows of one."""

    def memory(self) -> list[Memory]: ...

    def begin_run(self) -> None: ...

    def perform(self, task: Task, progress: Callable[[], None]) -> Outcome:
        """A task that trains leaves its gradient in `gradients`. None changes `weights`."""
