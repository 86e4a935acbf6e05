"""A process that has the stand-in device, and calls what a test hands it."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from cloud_agents.agent.agent import Agent
from cloud_agents.agent.options import AgentOptions
from cloud_agents.engine import devices
from cloud_agents.pool.pool import Pool
from tests.support import stand_in
from tests.support.warm import FORKS

DEVICE = f"{stand_in.NAME}:0"
# These two live in that process. Whatever a test patches there is undone after it.
patches, agents = pytest.MonkeyPatch(), []


class StandInProcess(ProcessPoolExecutor):
    """Its functions and their arguments are pickled, so a function must lie at a module's top."""

    def __init__(self):
        super().__init__(1, FORKS, _install, (dict(os.environ),))

    def call(self, function, *arguments, **options):
        return self.submit(function, *arguments, **options).result(200)

    @contextmanager
    def fresh(self):
        """Start as an unused card. Nothing may have been refused, unless the test took it."""
        self.call(_begin, os.getcwd())  # noqa: PTH109
        try:
            yield self
        finally:
            self.call(_end)
        assert self.call(take_refusals) == []


def _install(environment):
    os.environ.update(environment)
    stand_in.install()


def _begin(folder):
    os.chdir(folder)
    devices.release_memory()
    stand_in.reset()


def _end():
    while agents:
        agents.pop().leave()
    patches.undo()


def device():
    return torch.device(DEVICE)


def start_agent(connection):
    agent = Agent(Pool.open(connection), AgentOptions(name="card", device=DEVICE, threads=1))
    stand_in.hand_over()  # It has tried the device, and none of its threads has begun.
    agent.start()
    agents.append(agent)


def read(name):
    return getattr(stand_in.card, name)


def take_refusals():
    found = list(stand_in.refusals)
    stand_in.refusals.clear()
    return found
