"""A helper process that cannot outlive its parent, even a parent that is killed.

The parent holds the only writing end of the child's standard input. When that closes, for
whatever reason, the child ends all that it started.
"""

import ctypes
import json
import signal
import subprocess
import sys
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import IO, Any

import psutil

GRACE_SECONDS = 10
PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 15, 36


class Child:
    def __init__(
        self, module: str, *, env: Mapping[str, str] | None = None, log: IO[bytes] | None = None
    ) -> None:
        # In a session of its own it misses Ctrl-C, so the parent can stop things in order.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env,
            start_new_session=True,
        )

    def send(self, message: Mapping[str, Any]) -> None:
        """Passwords go this way, where no list of processes shows them."""
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()

    def messages(self) -> Generator[dict[str, Any], None, None]:
        assert self.process.stdout
        with self.process.stdout as lines:
            yield from map(json.loads, lines)

    def stop(self, grace: float = GRACE_SECONDS) -> None:
        assert self.process.stdin
        family = _descendants(self.process.pid) if self.process.poll() is None else []
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        self.process.kill()
        self.process.wait()
        _kill(family)


def adopt_orphans() -> None:
    """On Linux, stay the ancestor of all that we start, even when a process between us dies."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def rename_process(name: str) -> None:
    _prctl(PR_SET_NAME, name.encode())


def end_descendants() -> None:
    for _ in range(3):  # One may start another while we look.
        family = _descendants()
        _kill(family)
        psutil.wait_procs(family, timeout=1)


def _prctl(option: int, value: int | bytes) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


def _descendants(pid: int | None = None) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
