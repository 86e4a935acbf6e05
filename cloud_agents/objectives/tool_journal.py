"""What tools, environments and their rewards have returned, so that none need repeat itself."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Line = Mapping[str, Any]


@dataclass
class ToolJournal:
    """It knows the lines from `first_step` on. If it `is_closed`, nothing may be called."""

    read: Callable[[], Iterable[Line]] = tuple
    write: Callable[[dict[str, Any]], None] = lambda _: None
    end_exactness: Callable[[str | None], None] = lambda _: None
    first_step: int = 0
    is_closed: bool = False

    def find(self, key: str, code: str) -> Line | None:
        """Return the newest line of this key. A run takes none that other `code` has given."""
        line = self._lines.get(key)
        return line if line and (self.is_closed or line["code"] == code) else None

    @cached_property
    def _lines(self) -> dict[str, Line]:
        return {line["key"]: line for line in self.read() if line["step"] >= self.first_step}
