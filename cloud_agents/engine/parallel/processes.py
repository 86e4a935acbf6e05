"""Starting, calling and ending the processes of a group. Each of them runs this module."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cloud_agents.errors import ConfigError, RankLostError
from cloud_agents.system.libraries import importing, quieten

if TYPE_CHECKING:
    import torch

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Processes:
    """These are a group's processes, as the agent sees them. If one fails, all are ended.

    Each has a socket for calls, and ends itself when its standard input closes.
    """

    def __init__(self, devices: Sequence["torch.device"]) -> None:
        if os.name != "posix":
            raise ConfigError("an agent of several devices needs Linux or macOS")
        self.closed = False
        self._folder = Path(tempfile.mkdtemp(prefix="ca-group-"))
        self._lock = threading.Lock()
        self._links: list[Connection] = []
        self.running: list[subprocess.Popen[bytes]] = []
        # The ranks share a machine, so their sockets stay off the network.
        env = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
        # Huge pages halve what fsdp pays on a CPU for gathering blocks into fresh memory.
        env |= {"THP_MEM_ALLOC_ENABLE": "1", **os.environ}
        for rank, device in enumerate(devices):
            ours, theirs = socket.socketpair()
            words = [theirs.fileno(), rank, len(devices), device, self._folder / "meeting"]
            command = [sys.executable, "-P", "-m", __name__, *map(str, words)]
            with theirs:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=env,
                    start_new_session=True,
                )
            self.running.append(process)
            self._links.append(Connection(ours.detach()))

    def call(
        self, name: str, *arguments: Any, progress: Callable[[], None] | None = None
    ) -> list[Any]:
        """Call a `RankServer` method on every rank, and return their answers.

        If `progress` raises, the ranks still finish what they began.
        """
        with self._lock:
            try:
                if self.closed:
                    raise EOFError
                for link in self._links:
                    link.send((name, arguments))
                answers, interruption = self._gather(progress)
            except (EOFError, OSError):
                self.close()
                raise RankLostError("a process of this agent's group died") from None
        if interruption:
            raise interruption
        return answers

    def close(self) -> None:
        self.closed = True
        for process in self.running:
            process.kill()
            process.wait()
            if process.stdin:
                process.stdin.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _gather(self, progress: Callable[[], None] | None) -> tuple[list[Any], Exception | None]:
        answers: dict[Connection, Any] = {}
        interruption = None
        while waiting := [link for link in self._links if link not in answers]:
            for link in (each for each in wait(waiting) if isinstance(each, Connection)):
                kind, value = link.recv()
                if kind == "answer":
                    answers[link] = value
                elif kind == "error":
                    # Where a rank died, its peers' errors are only the echo.
                    if any(process.poll() is not None for process in self.running):
                        raise EOFError
                    self.close()  # The others may wait for it in a collective.
                    raise value
                elif progress and not interruption:
                    try:
                        progress()
                    except Exception as error:
                        interruption = error
        return [answers[link] for link in self._links], interruption


def main() -> None:
    """Serve as one rank. It watches its agent from the start, since importing torch is slow."""
    descriptor, rank, size, device, meeting = sys.argv[1:]
    threading.Thread(target=_end_with_the_agent, daemon=True).start()
    quieten()
    with importing():
        from cloud_agents.engine.parallel.rank_server import RankServer

    server = RankServer(Connection(int(descriptor)), int(rank), int(size), device, meeting)
    try:
        server.serve()
    except (EOFError, ConnectionError):
        os._exit(0)


def _end_with_the_agent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main()
