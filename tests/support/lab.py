"""A pool on the shared CouchDB, with the real coordinator and agents as threads of the test."""

import json
import secrets
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from functools import partial

from cloud_agents.agent.agent import Agent
from cloud_agents.agent.options import AgentOptions
from cloud_agents.agent.worker import UnsentResult, Worker
from cloud_agents.config import load_settings
from cloud_agents.coordinator import Coordinator
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import StoppedError
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from cloud_agents.transport.store_folder import create_store, remove_store
from cloud_agents.transport.stores import open_store, reachable_stores

PASSWORD = "a-password-of-the-tests"


def wait_until(condition, seconds=120):
    """A costly condition is asked less often, since it shares its cores with what it waits for."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(min(0.02 + 30 * (time.thread_time() - began), 0.5))


def metrics(output):
    path = output / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole_lines]


def losses(output):
    return [(line["step"], line["loss"]) for line in metrics(output) if "loss" in line]


def begins(step, job):
    """Whether it is the first try at the first micro-batch of this step."""
    found = job.job_type, job.params.step, job.params.first_leaf, job.attempt
    return found == ("gradient_computation", step, 0, 1)


def trains(step, job):
    return (job.job_type, job.params.step) == ("gradient_computation", step)


def meddled(meddle):
    """A worker whose every job goes through `meddle(job, compute)`, which also sends it."""

    class Meddled(Worker):
        def compute(self, job, *arguments):
            def compute(job=job):
                computed = Worker.compute(self, job, *arguments)
                result = self.send(computed)
                if computed.gradient:
                    computed.gradient.buffer.release()
                return result

            return UnsentResult(meddle(job, compute))

    return Meddled


class Intercepted:
    """A store as an agent elsewhere has it, which calls `before(verb, blob)` at every chunk."""

    def __init__(self, before, pool, leader):
        self._before, self._chunks = before, open_store(pool, leader)

    def put(self, blob, index, data):
        self._before("put", blob)
        self._chunks.put(blob, index, data)

    def get(self, blob, index, into):
        self._before("get", blob)
        self._chunks.get(blob, index, into)


class Lab:
    def __init__(self, url, folder, defaults):
        self.output, self.store = folder / "run", folder / "tensors"
        create_store(self.store)
        self.settings = defaults | {
            "output_dir": str(self.output),
            "agents": 0,
            "couchdb_url": url,
            "couchdb_user": "admin",
            "couchdb_password": PASSWORD,
            "couchdb_database": f"pool_{secrets.token_hex(4)}",
            "tensor_store": str(self.store),
        }
        self.connection = Connection.external(load_settings(self.settings))
        self.pool = Pool.open(self.connection)
        self.pool.documents.create_database(self.pool.name, "pool")
        self.client = CouchDBClient(self.pool)
        self._agents, self._runs, self._pools = [], [], [self.pool]

    def add_agent(
        self, name="agent", *, meddle=None, before_chunk=None, connection=None, options=None, **more
    ):
        options = AgentOptions(name=name, threads=1, device="cpu", **options or {})
        if meddle:
            more["worker"] = meddled(meddle)
        if before_chunk:
            more["open_store"] = partial(Intercepted, before_chunk)
        self._pools.append(pool := Pool.open(connection or self.connection))
        agent = Agent(pool, options, **more)
        agent.start()
        self._agents.append(agent)
        return agent

    def add_agents(self, count, **options):
        return [self.add_agent(f"agent{index}", **options) for index in range(count)]

    def until_all_have_worked(self, count, job_type="evaluation"):
        """Holds each agent's first job until all have one, so that no early one does it all."""
        working = set()

        def meddle(job, compute):
            if job.job_type == job_type:
                working.add(job.agent)
                wait_until(lambda: len(working) == count)
            return compute()

        return meddle

    def start(self, **changes):
        """The run's future. Its `coordinator` can be told to stop."""
        run = Future()
        run.coordinator = Coordinator(self.settings | changes)

        def train():
            try:
                run.set_result(run.coordinator.train())
            except Exception as error:
                run.set_exception(error)

        threading.Thread(target=train, daemon=True).start()
        self._runs.append(run)
        return run

    def train(self, **changes):
        return self.start(**changes).result(120)

    def train_until(self, step, **changes):
        """Stop the run as Ctrl-C would, while the step after `step` waits for its first job."""
        return self.stop_at(self.start(**changes), partial(trains, step + 1))

    def stop_at(self, run, is_there, **agent):
        """Have an agent work until such a job, stop the run there, and return its error."""

        def stop_there(job, compute):
            if is_there(job):
                run.coordinator.stop()
                wait_until(run.done)
            return compute()

        added = self.add_agent(meddle=stop_there, **agent)
        error = run.exception(120)
        added.leave()
        return error

    def start_and_lose_an_agent(self, is_there, **changes):
        """Return the run once its only agent has died at such a job, with no word to the pool."""

        def die_there(job, compute):
            if is_there(job):
                mortal.halt.request(StoppedError())
            return compute()

        mortal = self.add_agent("mortal", meddle=die_there)
        run = self.start(**changes, lease_seconds=2)
        wait_until(lambda: mortal.halt.reason)
        return run

    def chunks(self, kind="mapped"):
        return reachable_stores(self.pool)[kind]

    def losses(self):
        return losses(self.output)

    def workers(self):
        """The names of the agents whose results counted."""
        lines = map(json.loads, (self.output / "jobs.jsonl").read_text().splitlines())
        return {agent.split(".")[1] for line in lines for agent in line["agents"]}

    def jobs(self):
        documents = self.pool.documents
        reply = documents.server.json(
            "GET", self.client.database, "_all_docs", params={"include_docs": "true"}
        )
        return [row["doc"] for row in reply["rows"] if "job_type" in row["doc"]]

    def command_line(self, **changes):
        """Arguments that name this run to a command."""
        path = self.output.with_suffix(".yaml")
        path.write_text(json.dumps(self.settings | changes))
        return ["--config", str(path)]

    def close(self):
        for run in self._runs:
            run.coordinator.stop()
        for agent in self._agents:
            agent.leave()
        for run in self._runs:
            run.exception(60)
        for database in self.pool.documents.databases(self.pool.name):
            self.pool.documents.drop_database(database)
        for pool in self._pools:
            pool.close()
        remove_store(self.store)


def calm_run(url, folder, settings):
    """The summary of a run on one agent to which nothing happens, and its losses."""
    with closing(Lab(url, folder, settings)) as lab:
        lab.add_agent()
        return lab.train() | {"losses": lab.losses()}
