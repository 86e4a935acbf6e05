"""What every reader of rows is given and what it yields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cloud_agents.data.notes import Notes, Place
from cloud_agents.errors import DataError

MAX_ROW_CHARACTERS = 4_000_000


class Record(NamedTuple):
    place: Place
    cells: Mapping[str, object]


@dataclass(frozen=True)
class Reading:
    """This is one pass over one source."""

    name: str
    notes: Notes
    is_header: Callable[[Sequence[str]], bool]

    def error(self, place: Place, problem: str) -> DataError:
        return DataError(f"{self.name}, {place}: {problem}")

    def too_long(self, place: Place) -> DataError:
        return self.error(
            place,
            f"the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit. "
            "Look for a quote that is not closed, or put long documents in text files.",
        )
