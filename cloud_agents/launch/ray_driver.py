"""The child that runs Ray's driver: it places agents, and reports and restarts those that die."""

import json
import math
import os
import queue
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

import ray
from ray.exceptions import RayActorError
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cloud_agents.agent.heartbeat import agent_id
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import CloudAgentsError, ConfigError
from cloud_agents.launch.ray_actor import AgentHost
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system import machine
from cloud_agents.system.child import adopt_orphans, end_descendants
from cloud_agents.system.clock import Clock

OBJECT_STORE_BYTES = 80 * 2**20  # Ray's least. No job and no tensor goes through it.
FAREWELL_SECONDS = 3
KILL_SECONDS = 10
MAX_OUT_OF_MEMORY = 3
RESTART_PAUSE_SECONDS = 0.2


class Supervisor:
    def __init__(self, order: dict[str, Any], parent: IO[str]) -> None:
        self._order, self._parent = order, parent
        self._actors: list[Any] = []
        self._groups: list[Any] = []
        self._serving: dict[Any, tuple[int, str]] = {}
        self._client: CouchDBClient | None = None
        self._on_gpus, self._sharers = False, 1
        self._out_of_memory = 0

    def run(self, orders: "queue.SimpleQueue[dict[str, Any]]") -> NoReturn:
        self._start_ray()
        self._add_actors()
        work = orders.get()
        self._client = CouchDBClient(
            Pool.open(Connection(**work["connection"])), RetryPolicy(seconds=0)
        )
        while True:
            self._add_actors()
            busy = {slot for slot, _ in self._serving.values()}
            for slot in sorted(set(range(len(self._actors))) - busy):
                name = f"{work['options']['name'][:24]}-{slot}"
                id = agent_id(self._client.pool.login, name, Clock().nonce())
                options = {**work["options"], "name": name, "sharers": self._sharers}
                call = self._actors[slot].serve.remote(work["connection"], options, id)
                self._serving[call] = slot, id
            if not self._serving:  # The cluster has no room yet.
                time.sleep(1)
            for call in ray.wait(list(self._serving), timeout=1)[0]:
                self._ended(call)

    def say(self, **message: Any) -> None:
        with suppress(OSError):
            print(json.dumps(message), file=self._parent, flush=True)

    def mark_agents_left(self) -> None:
        for _, id in list(self._serving.values()):
            self._mark_left(id)

    def _start_ray(self) -> None:
        address = self._order["address"]
        if address is None:
            ray.init(
                address="local",
                include_dashboard=False,
                log_to_driver=False,
                num_cpus=(self._order["count"] or 0) * self._order["devices"]
                or min(machine.cores(), machine.LOCAL_CPU_AGENTS),
                object_store_memory=OBJECT_STORE_BYTES,
                _temp_dir=self._order["home"],
            )
            return
        try:
            ray.init(address=address, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise ConfigError(
                f"ray_address: cannot join the cluster at {address}: {error}"
            ) from None

    def _add_actors(self) -> None:
        """An actor whose node is lost waits for another, so the number only ever grows."""
        resources, count = ray.cluster_resources(), self._order["count"]
        gpus, on_cluster = int(resources.get("GPU", 0)), self._order["address"] is not None
        if gpus and self._order["gpus"] and not self._on_gpus:
            self._on_gpus = True
            self._retire_all()
        devices = self._order["devices"]
        if self._on_gpus:
            if devices > gpus and not on_cluster:
                raise ConfigError(
                    f"an agent of {devices} devices needs more GPUs than these {gpus}"
                )
            wanted = count or max(1, gpus // devices)
            whole = on_cluster or devices > 1
            share = {"CPU": 0, "GPU": devices if whole else 1 / math.ceil(wanted / gpus)}
        else:
            # A node with fewer cores than an agent has threads still gets one agent.
            largest = int(max(node["Resources"].get("CPU", 0) for node in ray.nodes()))
            cpus = max(1, min(devices * (self._order["threads"] if on_cluster else 1), largest))
            wanted, share = count or int(resources.get("CPU", 0)) // cpus, {"CPU": cpus, "GPU": 0}
        places = gpus if self._on_gpus else sum(node["Alive"] for node in ray.nodes())
        self._sharers = max(1, math.ceil(wanted / max(1, places)))
        while len(self._actors) < wanted:
            self._actors.append(self._actor(share))

    def _actor(self, share: dict[str, float]) -> Any:
        options: dict[str, Any] = {"num_cpus": share["CPU"], "num_gpus": share["GPU"]}
        if self._order["devices"] > 1:
            # The group keeps its devices, all on one node, while its actor is restarted.
            group = placement_group([{name: n for name, n in share.items() if n}], "STRICT_PACK")
            self._groups.append(group)
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group)
        kind: Any = ray.remote(AgentHost)
        return kind.options(max_restarts=-1, **options).remote()

    def _retire_all(self) -> None:
        """Beside a GPU, an agent on a CPU would add little and end bit equality."""
        while self._actors:
            ray.kill(self._actors.pop())
        while self._groups:
            remove_placement_group(self._groups.pop())
        # A kill takes a moment, in which a heartbeat would undo our word that the agent has left.
        if calls := list(self._serving):
            ray.wait(calls, num_returns=len(calls), timeout=KILL_SECONDS)
        self.mark_agents_left()
        self._serving.clear()

    def _ended(self, call: Any) -> None:
        _, id = self._serving.pop(call)
        try:
            ending = ray.get(call)
        except RayActorError as error:
            if getattr(error, "actor_init_failed", False):
                raise CloudAgentsError(f"Ray cannot start an agent: {error}") from None
            ending = None
        except ray.exceptions.OutOfMemoryError:
            self._mark_left(id)
            self._out_of_memory += 1
            if self._out_of_memory >= MAX_OUT_OF_MEMORY:
                raise CloudAgentsError(
                    "Ray keeps ending agents for lack of memory. Launch fewer, or set "
                    "global_batch_size and a smaller batch_size."
                ) from None
            self.say(note=f"Ray ended the agent {id} for lack of memory, and is starting another.")
            return
        if ending:
            self.say(error=f"the agent {id} cannot go on: {ending[0]}", exit_status=ending[1])
        elif self._mark_left(id):
            self.say(note=f"Agent {id} died, and Ray is starting another.")
        else:  # A call fails at once while its actor is still being restarted.
            time.sleep(RESTART_PAUSE_SECONDS)

    def _mark_left(self, id: str) -> bool:
        assert self._client
        with suppress(CloudAgentsError):
            return self._client.mark_left(id)
        return False


def main() -> None:
    # Ray prints, and its processes inherit our output, so messages get a descriptor of their own.
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # So do the orders. On Windows, a process that inherits a pipe with a pending read hangs.
    lines = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    adopt_orphans()
    first = json.loads(lines.readline())
    supervisor = Supervisor(first, parent)
    orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def watch_parent() -> None:
        for line in lines:
            orders.put(json.loads(line))
        _shut_down(supervisor, Path(first["home"]))

    watcher = threading.Thread(target=watch_parent)
    watcher.start()
    try:
        supervisor.run(orders)
    except CloudAgentsError as error:
        supervisor.say(error=str(error), exit_status=error.exit_status)
    except Exception as error:
        supervisor.say(error=f"Ray failed: {type(error).__name__}: {error}", exit_status=1)
    watcher.join()


def _shut_down(supervisor: Supervisor, home: Path) -> NoReturn:
    """A local Ray holds nothing worth a slow stop. A cluster ends the actors of a lost driver."""
    end_descendants()
    farewell = threading.Thread(target=supervisor.mark_agents_left, daemon=True)
    farewell.start()
    farewell.join(FAREWELL_SECONDS)
    end_descendants()
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
