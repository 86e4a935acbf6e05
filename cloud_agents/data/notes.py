"""Keeps account of every row that was dropped or cut, by its line."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Place(NamedTuple):
    """Where a row is in its file: a line of text, or a row of a sheet or table."""

    number: int
    unit: str = "line"
    sheet: str = ""

    def __str__(self) -> str:
        return f"{_sheet(self.sheet)}{self.unit} {self.number}"


class Notes:
    """These are one source's notes. They leave out its name, so that they outlast a renaming."""

    def __init__(self) -> None:
        self._remarks: list[str] = []
        self._rows: dict[tuple[str, str, str], array[int]] = {}

    def remark(self, text: str) -> None:
        self._remarks.append(text)

    def row(self, place: Place, fate: str) -> None:
        """`fate` completes "3 rows ...", as in "dropped, having no answer"."""
        self._rows.setdefault((fate, place.sheet, place.unit), array("q")).append(place.number)

    def __iter__(self) -> Iterator[str]:
        yield from self._remarks
        for (fate, sheet, unit), numbers in self._rows.items():
            plural = "s" if len(numbers) > 1 else ""
            places = f"{_sheet(sheet)}{unit}{plural} {', '.join(_ranges(numbers))}"
            yield f"{len(numbers):,} row{plural} {fate}: {places}"


def _sheet(name: str) -> str:
    return f'sheet "{name}", ' if name else ""


def _ranges(numbers: Sequence[int]) -> Iterator[str]:
    first = numbers[0]
    for index, number in enumerate(numbers, start=1):
        following = numbers[index] if index < len(numbers) else -1
        if following not in (number, number + 1):
            yield str(number) if number == first else f"{first}-{number}"
            first = following
