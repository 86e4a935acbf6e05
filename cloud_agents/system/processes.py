"""Naming a process of this machine in a file, so that another can tell whether it still lives."""

from contextlib import suppress
from typing import Self

import psutil

from cloud_agents.system.files import VersionedRecord

START_TOLERANCE = 3  # Seconds. Linux counts a start from the boot, whose time the clock may move.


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
