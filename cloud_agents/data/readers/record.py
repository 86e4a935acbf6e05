"""What every reader of rows is given and what it yields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cloud_agents.data.notes import Notes, Place
from cloud_agents.errors import DataError

MAX_ROW_CHARACTERS = 4_000_000


class RawRow(NamedTuple):
    place: Place
    cells: Mapping[str, object]


def without_nulls(value: Any) -> Any:
    """Undo what Arrow does to objects, each of which gets every key that any of them has."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def arrow_record(number: int, cells: Mapping[str, object]) -> RawRow:
    return RawRow(Place(number, "row"), {name: without_nulls(cell) for name, cell in cells.items()})


@dataclass(frozen=True)
class ReadContext:
    """This is one pass over one source."""

    name: str
    notes: Notes
    is_header: Callable[[Sequence[str]], bool]
    encoding: str | None = None

    def error(self, place: Place, problem: str) -> DataError:
        return DataError(f"{self.name}, {place}: {problem}")

    def too_long(self, place: Place) -> DataError:
        return self.error(
            place,
            f"the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit. "
            "Look for a quote that is not closed, or put long documents in text files.",
        )
