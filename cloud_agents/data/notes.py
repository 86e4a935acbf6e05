"""Keeps account of all that was dropped, cut or left out of a row, by its line."""

from array import array
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple


class Place(NamedTuple):
    """Where a row is in its file: a line of text, or a row of a sheet or table."""

    number: int
    unit: str = "line"
    sheet: str = ""

    def __str__(self) -> str:
        return f"{self.label} {self.number}"

    @property
    def label(self) -> str:
        return f'sheet "{self.sheet}", {self.unit}' if self.sheet else self.unit


class Notes:
    """These are one source's notes. They leave out its name, so that they outlast a renaming.

    `newly_read` names what its rows have that an earlier release read in another way, each with
    the version of the reading that changed that.
    """

    def __init__(self) -> None:
        self.newly_read: dict[str, int] = {}
        self.has_semicolons = False
        self._remarks: list[str] = []
        self._counts: Counter[tuple[str, str]] = Counter()
        self._ranges: dict[tuple[str, str], array[int]] = {}

    def remark(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.append(text)

    def row(self, place: Place, fate: str, remedy: str = "") -> None:
        """`fate` completes "3 rows ...", as in "dropped, having no answer"."""
        kind = f"{fate} ({remedy})" if remedy else fate, place.label
        ends = self._ranges.setdefault(kind, array("q"))
        self._counts[kind] += 1
        if ends and place.number - ends[-1] in (0, 1):
            ends[-1] = place.number
        else:
            ends.extend([place.number] * 2)

    def __iter__(self) -> Iterator[str]:
        yield from self._remarks
        for (fate, label), ends in self._ranges.items():
            count, pairs = self._counts[fate, label], zip(ends[::2], ends[1::2], strict=True)
            plural = "s" if count > 1 else ""
            numbers = ", ".join(f"{a}-{b}" if a != b else str(a) for a, b in pairs)
            yield f"{count:,} row{plural} {fate}: {label}{plural} {numbers}"


class RowNotes:
    """These are one row's notes, each taken once, however many of its turns cause it."""

    def __init__(self, notes: Notes, place: Place) -> None:
        self._notes, self._place = notes, place
        self._taken: set[str] = set()

    def add(self, fate: str, remedy: str = "") -> None:
        if fate not in self._taken:
            self._taken.add(fate)
            self._notes.row(self._place, fate, remedy)

    def newly_read(self, what: str, since: int = 2) -> None:
        self._notes.newly_read[what] = since
