"""An agent that has a process to itself.

Only the end of a process frees all of a GPU, at once and whatever it is doing. So a pause ends
it, and the next one waits for the owner before it touches the device.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from cloud_agents.agent import pausing
from cloud_agents.agent.heartbeat import Heartbeater, agent_id, first_heartbeat
from cloud_agents.agent.holder import MAX_ANNOUNCED
from cloud_agents.agent.options import AgentOptions
from cloud_agents.agent.owner import Owner
from cloud_agents.checkpoints.shards.disk import ShardDisk
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import CloudAgentsError, PausedError, StoppedError
from cloud_agents.jobs import Heartbeat, Holding, Pause
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.system import machine
from cloud_agents.system.clock import Clock, Halt
from cloud_agents.system.libraries import importing
from cloud_agents.system.signals import on_stop_signals

if TYPE_CHECKING:  # A paused agent does not load torch.
    from cloud_agents.agent.agent import Agent

LOOK_SECONDS = 0.1
FAREWELL_SECONDS = 2  # A pool that does not answer must not keep the owner waiting.

log = logging.getLogger(__name__)


def serve(connection: Connection, options: AgentOptions, id: str | None = None) -> NoReturn:
    """Serve until a signal, a pause or an error, and raise it.

    The main thread only waits. In the middle of a backward pass it could not hear a signal.
    """
    machine.keep_freed_memory()
    pool, owner = Pool.open(connection), Owner(options)
    id = id or agent_id(pool.login, options.name, Clock().nonce())
    if pause := owner.standing_order() or (Pause(why="busy") if options.when_idle else None):
        paused = {"state": "paused", "pause": pause, "holding": _shards_of(options)}
        _wait_for(owner, pool, first_heartbeat(id, options).replace(**paused))
    with pausing.working():
        with importing():
            from cloud_agents.agent.agent import Agent

        if not owner.standing_order():
            _work(Agent(pool, options, id=id, brake=owner.brake), owner)
    raise PausedError


def _work(agent: "Agent", owner: Owner) -> None:
    on_stop_signals(lambda number: agent.halt.request(StoppedError(number)))
    agent.start()
    pause = None
    try:
        while not (pause := owner.pause()):
            agent.halt.check()
            time.sleep(LOOK_SECONDS)
    finally:
        _try_briefly(partial(agent.leave, pause))


def _shards_of(options: AgentOptions) -> Holding | None:
    """Name a paused holder's checkpoints, so that no run starts anew for want of them."""
    if options.shard_dir is None:
        return None
    with closing(ShardDisk(options.shard_dir, None)) as disk:
        return Holding(capacity=0, sets=list(disk.sets.values())[-MAX_ANNOUNCED:])


def _wait_for(owner: Owner, pool: Pool, heartbeat: Heartbeat) -> None:
    """Tell the pool of the pause for as long as it lasts."""
    clock, halt = Clock(), Halt()
    client = CouchDBClient(pool, RetryPolicy(clock, halt))
    heartbeater = Heartbeater(client, clock, halt, heartbeat, dict)
    clock.spawn("heartbeat", halt.guard(heartbeater.beat))
    told, state = None, "left"
    try:
        while pause := owner.pause():
            if pause != told:
                log.info("This agent is %s.", told := pause)
                heartbeater.note(pause=pause)
            halt.check()
            time.sleep(LOOK_SECONDS)
        state = "idle"
    finally:
        halt.request(StoppedError())
        _try_briefly(partial(heartbeater.last_beat, state=state, pause=None, holding=None))
    log.info("The pause is over.")


def _try_briefly(function: Callable[[], None]) -> None:
    def quietly() -> None:
        with suppress(CloudAgentsError):
            function()

    (thread := threading.Thread(target=quietly, daemon=True)).start()
    thread.join(FAREWELL_SECONDS)
