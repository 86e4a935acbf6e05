"""One seeded run of the real coordinator and agents, and what must hold of it.

python -m tests.simulation.scenario FIRST_SEED COUNT
"""

import json
import logging
import os
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from greenlet import getcurrent

from cloud_agents.agent.agent import Agent
from cloud_agents.agent.options import AgentOptions
from cloud_agents.checkpoints import folder
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.jobs import Leader
from cloud_agents.leadership.lease import Lease
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from cloud_agents.system.clock import Halt
from cloud_agents.training.leader import lead_run
from cloud_agents.training.results import ResultReader
from cloud_agents.training.terms import Candidate
from cloud_agents.transport.objects import ObjectChunks
from cloud_agents.transport.store_folder import create_store
from tests.simulation.faults import (
    LEASE,
    LinkedChunks,
    LinkedDocuments,
    LinkedGateway,
    Mapped,
    Server,
    Weather,
)
from tests.simulation.toy import SETTINGS, TimedReplica, training_run
from tests.simulation.world import Process, World
from tests.support.lab import metrics

DEADLINE = 2000
STANDSTILL = 20 * LEASE  # The longest that a run may make no step, once no fault holds it up.
OPTIONS = AgentOptions(name="agent", machine="simulated", device="cpu", threads=1)
CONNECTION = Connection(url="simulated", pool="pool", user="login")
NAMES = dict.fromkeys(["holder", "run_name", "machine"], "simulated")
CLAIM = Leader(
    id="leader", term=0, run_id="0a", lease_seconds=LEASE, tensor_store="folder", **NAMES
)

LINKS = {
    "sync": {},
    "int8": {"compression": "int8", "num_epochs": 3, "steps_per_epoch": 6, "save_steps": 5},
    "local": {"mode": "local", "local_steps": 2, "compression": "fp16", "num_epochs": 3},
    "overlap": {"overlap": True, "compression": "fp16"},
    "overlap-int4": {"overlap": True, "compression": "int4", "num_epochs": 3},
    "async": {"mode": "async", "max_staleness": 1},
    "dpo": {"objective": "dpo", "compression": "int8"},
    "grpo": {"objective": "grpo", "rewards": "regex:[12]", "grpo": {"num_generations": 2}},
    "grpo-kl": {"objective": "grpo", "rewards": "regex:[12]", "overlap": True}
    | {"grpo": {"num_generations": 2, "beta": 0.1}},
}


class Ending(NamedTuple):
    result: dict
    faults: Counter
    sharings: set
    seconds: float


class Scenario:
    def __init__(self, seed, folder, link):
        self.world = world = World(seed)
        self.calm = seed is None
        self.weather, self.server = Weather(world, calm=self.calm), Server(world, folder / "store")
        self.root, self.summaries = folder / "run", []
        self._is_mapped, self._progressed = world.random.random() < 0.5, 0.0
        audits = 0 if self.calm else world.random.choice([0, 0, 0, 0.3])
        self.config = Settings(
            output_dir=self.root, audit_fraction=audits, **SETTINGS | LINKS[link]
        )
        self.sharings = set()
        self._leading, self._coordinators = 0, []
        self.server.on_write, self.server.on_drop = self._on_write, self._on_drop
        world.watch = self._watch

    def run(self):
        chance = self.world.random
        starts = [self._coordinator] * (1 if self.calm else chance.randint(1, 2))
        starts += [self._agent] * (1 if self.calm else chance.randint(1, 4))
        for start in starts:
            self.world.start(Process(self.world), lambda start=start: self._keep_up(start))
        # A frozen coordinator must wake and be heard out before the folder is judged.
        self.world.run(lambda: self.summaries and not self._busy(), DEADLINE)
        summary = json.loads((self.root / "summary.json").read_text())
        lines = [{k: v for k, v in line.items() if k != "elapsed"} for line in metrics(self.root)]
        kept = ("weights_sha256", "steps", "examples", "tokens", "eval_loss", "bit_exact")
        assert {each["weights_sha256"] for each in self.summaries} == {summary["weights_sha256"]}
        result = {name: summary[name] for name in kept} | {"metrics": lines}
        if self.config.mode == "async":  # Only the counts are promised.
            last = CheckpointStore(self.root).peek().state
            result = {name: summary[name] for name in ("steps", "examples", "tokens")}
            result |= {"lines": [line["step"] for line in lines], "unapplied": last.unapplied}
        return Ending(result, +self.world.faults, self.sharings, self.world.now)

    def note_sum(self, future, shares):
        """The jobs that were added up must have each micro-batch of their request once."""
        sizes = tuple(share.leaves for share in shares)
        costs = [share.cost for share in shares]
        nodes = [range(*edges) for edges in pairwise(accumulate(sizes, initial=0))]
        assert nodes[-1].stop == len(future.node), f"{sizes} is not {future.node}"
        assert costs == list(map(future.cost, nodes)), f"{costs} are of other micro-batches"
        self.sharings.add(sizes)

    def _busy(self):
        return any(not process.dead for process in self._coordinators)

    def _keep_up(self, start):
        """As a person or a supervisor would, start it again some time after each death."""
        while not self.summaries:
            self.world.wait(self.world.random.uniform(0, 1))
            process = Process(self.world)
            links = self.server, self.weather, process
            pool = Pool(CONNECTION, LinkedDocuments(*links))
            process.is_agent = start == self._agent
            start(process, pool, self._store(links, process))
            while not process.dead:
                self.world.wait(1)

    def _store(self, links, process):
        if not self._is_mapped:
            return ObjectChunks(LinkedChunks(*links))
        is_far = process.is_agent and self.world.random.random() < 0.5
        return LinkedGateway(*links) if is_far else Mapped(*links)

    def _coordinator(self, process, pool, store):
        def train():
            run = training_run(self.config, store)
            lease = Lease(pool, process)
            summary = lead_run(run, Candidate(lease, CLAIM, Halt(), alone=False))
            lease.release()
            self.summaries.append(summary)
            process.dead = True

        self._coordinators.append(process)
        process.spawn("coordinator", train)

    def _agent(self, process, pool, store):
        chance = self.world.random
        seconds = chance.choice([0.005, 0.03, 0.1, 0.3, 1])
        process.link_seconds = chance.choice([0, 0, 0.05, 0.5])

        def take_time():
            nonlocal seconds
            seconds = (
                min(1, seconds * chance.choice([0.25, 4])) if chance.random() < 0.03 else seconds
            )
            process.sleep(seconds * chance.uniform(0.5, 1.5))

        def watch():
            while not agent.halt.reason:
                process.sleep(5)
            raise AssertionError(f"an agent gave up: {agent.halt.reason!r}")

        def build(recipe, base, device, threads, loss, placement):
            return TimedReplica(loss, take_time)

        agent = Agent(pool, OPTIONS, process, build, open_store=lambda *_: store)
        agent.start()
        process.spawn("watch", watch)

    def _on_write(self, process, database, document):
        if document["_id"].startswith("version-"):
            self._progressed = self.world.now
        if document["_id"] == "leader" and not document["released"]:
            process.term = document["term"]
        elif "job_type" in document and process.term and process.term > self._leading:
            # Its first job shows that the new term has the folder.
            self._leading = process.term

    def _on_drop(self, process, area):
        term = Pool(CONNECTION, None).term_of_area(area)
        assert term <= process.term, f"term {process.term} dropped {area}"

    def _watch(self, process, move):
        still = self.world.now - max(self._progressed, self.weather.calm_from)
        assert still < STANDSTILL, "the run stands still"
        deposed = process.term is not None and process.term < self._leading
        before = deposed and self._listing()
        move()
        if deposed and process.term < self._leading:
            self.world.faults["move of a deposed leader"] += 1
            after = self._listing()
            assert after == before, f"term {process.term} wrote under term {self._leading}"

    def _listing(self):
        places = [path for path in (self.root, self.root / "checkpoints") if path.exists()]
        files = [entry for place in places for entry in os.scandir(place) if entry.is_file()]
        return {entry.name: (entry.inode(), entry.stat().st_size) for entry in files}


def link_of(seed):
    return list(LINKS)[seed % len(LINKS)]


def simulate(seed, link=None):
    """A seed of None is the calm run."""
    with ExitStack() as stack:
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        root = stack.enter_context(tempfile.TemporaryDirectory(dir=memory))
        create_store(Path(root, "store"), Path(root))
        scenario = Scenario(seed, Path(root), link or link_of(seed))
        check, read = folder.TermFolder.check, ResultReader.read

        def read_and_count(reader, future):
            before = len(reader._shares)
            output = read(reader, future)
            scenario.note_sum(future, reader._shares[before:])
            return output

        def hazard(*_):
            scenario.weather.hazard(getcurrent().process)

        def check_then_hazard(term_folder):
            check(term_folder)
            hazard()

        # The disk's hazards: at each flush, and between a check of the fence and what it guards.
        stack.enter_context(patch.object(os, "fsync", hazard))
        stack.enter_context(patch.object(folder.TermFolder, "check", check_then_hazard))
        stack.enter_context(patch.object(ResultReader, "read", read_and_count))
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        stack.callback(scenario.world.end)
        return scenario.run()


@cache
def calm_result(link):
    return simulate(None, link).result


def verify(seed):
    try:
        ending, calm = simulate(seed), calm_result(link_of(seed))
        assert ending.result == calm, f"{ending.result} is not {calm}"
    except Exception as error:
        replay = f"python -m tests.simulation.scenario {seed} 1"
        raise AssertionError(f"seed {seed} fails: {error!r}\nReplay it: {replay}") from error
    return ending


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    faults = sum((verify(seed).faults for seed in range(first, first + count)), Counter())
    print(f"{count} seeds gave the calm run's weights and metrics, through {dict(faults)}")
