"""A process that has the stand-in device, and calls what a test hands it.

A module of tests takes its fixtures so: `card, process = stand_in_process.FIXTURES`.
"""

import os
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from cloud_agents.agent.agent import Agent
from cloud_agents.agent.options import AgentOptions
from cloud_agents.config import load_settings
from cloud_agents.engine.loading import RESIDENT
from cloud_agents.pool.pool import Pool
from cloud_agents.training.loading import load_run
from tests.support import stand_in
from tests.support.lab import wait_until
from tests.support.samples import SFT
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


@pytest.fixture(scope="module")
def process():
    with StandInProcess() as process:
        yield process


@pytest.fixture
def card(process):
    """Start as an unused card. Nothing may have been refused, unless the test took it."""
    process.call(_begin, Path.cwd())
    yield process
    process.call(_end)
    assert process.call(take_refusals) == []


FIXTURES = card, process


def _install(environment):
    os.environ.update(environment)
    stand_in.install()


def _begin(folder):
    os.chdir(folder)
    stand_in.reset()


def _end():
    end_agents()
    patches.undo()


def end_agents():
    """Wait for their threads too, which may still be at a spare job."""
    while agents:
        agents.pop().leave()
    wait_until(lambda: not {"agent", "upload"} & {each.name for each in threading.enumerate()})


def device():
    return torch.device(DEVICE)


def replica_on(where, settings, trains=True, placement=RESIDENT):
    source = load_run(load_settings(settings))[1].source
    replica = source.replica(where, 1, SFT, placement, trains=trains)
    replica.weights.values.copy_(source.initial_weights().values)
    return replica


def start_agent(connection, **options):
    agent = Agent(
        Pool.open(connection), AgentOptions(name="card", device=DEVICE, threads=1, **options)
    )
    stand_in.hand_over()  # It has tried the device, and none of its threads has begun.
    agent.start()
    agents.append(agent)


def read(name):
    return getattr(stand_in.card, name)


def take_refusals():
    found = list(stand_in.refusals)
    stand_in.refusals.clear()
    return found
