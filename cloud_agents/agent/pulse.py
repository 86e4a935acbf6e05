"""What an agent's work shows of itself, for the heartbeat to read."""

from collections.abc import Iterator
from contextlib import contextmanager

from cloud_agents.jobs import Download
from cloud_agents.store.tensors import Progress


class Pulse:
    def __init__(self) -> None:
        self.count = 0
        self._downloads: dict[object, Download] = {}

    @property
    def download(self) -> Download | None:
        return next(iter(list(self._downloads.values())), None)

    def advance(self) -> None:
        self.count += 1

    @contextmanager
    def downloading(self, what: str, size: int = 0, chunks: int = 1) -> Iterator[Progress]:
        """Yields what to call after each chunk. A size of 0 is one that is not known."""
        key, done = object(), 0

        def progress() -> None:
            nonlocal done
            done += 1
            self.advance()
            self._downloads[key] = Download(
                what=what, size=size, done=min(size, size * done // chunks)
            )

        self._downloads[key] = Download(what=what, size=size)
        try:
            yield progress
        finally:
            del self._downloads[key]
