"""Who is alive, told by whose document changes while we watch, and never by a date."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from cloud_agents.jobs import Document

D = TypeVar("D", bound=Document)


class _Sighting(NamedTuple):
    rev: str | None
    at: float
    has_changed: bool


class Liveness:
    """Times the silence of documents on the watcher's own clock, as of its latest look.

    After a gap in the watch, silence proves nothing, so every timer starts again.
    """

    def __init__(self) -> None:
        self.looked_at: float | None = None
        self._unbroken_since = 0.0
        self._seen: dict[str, _Sighting] = {}

    def look(self, documents: Iterable[D], now: float, lease: float) -> list[D]:
        """Take in one look, which may find nothing, and return the documents that are new in it."""
        if self.looked_at is None or now - self.looked_at > lease / 2:
            self._unbroken_since = now
        self.looked_at, news = now, []
        for document in documents:
            before = self._seen.get(document.id)
            if before is None or before.rev != document.rev:
                self._seen[document.id] = _Sighting(document.rev, now, before is not None)
                news.append(document)
        return news

    def watched_since(self, moment: float) -> float:
        """Return the seconds of unbroken watch that have passed since that moment."""
        return max(0.0, (self.looked_at or 0) - max(moment, self._unbroken_since))

    def silence(self, id: str) -> float:
        seen = self._seen.get(id)
        return self.watched_since(seen.at) if seen else 0.0

    def has_written(self, id: str) -> bool:
        """Say whether it has changed since we first saw it. The dead leave documents behind."""
        return id in self._seen and self._seen[id].has_changed

    def forget(self, id: str) -> None:
        self._seen.pop(id, None)
