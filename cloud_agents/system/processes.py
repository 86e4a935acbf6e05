"""A process's life: the signals that stop it, and a record by which others see that it lives."""

import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import psutil

from cloud_agents.system.files import VersionedRecord

START_TOLERANCE = 3  # Seconds. Linux counts a start from the boot, whose time the clock may move.


HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none.
BROKEN_PIPE = 13


class ProcessRecord(VersionedRecord):
    """A process is known by its id and its start, since ids are used again."""

    format: int = 1
    pid: int
    started: float

    @classmethod
    def of_this_process(cls, **more: object) -> Self:
        own = psutil.Process()
        return cls.model_validate({"pid": own.pid, "started": own.create_time(), **more})

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            found = psutil.Process(self.pid)
            is_same = abs(found.create_time() - self.started) < START_TOLERANCE
            if is_same and found.status() != psutil.STATUS_ZOMBIE:
                return found
        return None


def on_stop_signals(handler: Callable[[int], None]) -> None:
    """Handle Ctrl-C, SIGTERM and a closing terminal. Under `nohup` the last stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if HANG_UP and signal.getsignal(HANG_UP) is not signal.SIG_IGN:
        numbers.append(HANG_UP)
    for number in numbers:
        signal.signal(number, lambda number, _: handler(number))
