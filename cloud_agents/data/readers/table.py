"""What spreadsheets and delimited files share: a header somewhere near the top, then rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from cloud_agents.data.notes import Place
from cloud_agents.data.readers.record import RawRow, ReadContext

HEADER_WITHIN_ROWS = 30

Cells = tuple[Place, list[str]]


class Table(NamedTuple):
    """Unless it `is_recognised`, it has no columns to train on, and its header is a guess."""

    titles: list[Cells]
    header: Cells
    body: Iterator[Cells]
    is_recognised: bool


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_table(rows: Iterator[Cells], reading: ReadContext) -> Table | None:
    """Split the rows at their header. Without rows there is no table."""
    if not (head := list(islice(rows, HEADER_WITHIN_ROWS))):
        return None
    headers = [index for index, (_, cells) in enumerate(head) if reading.is_header(cells)]
    # A title may read "Text" too.
    index = max(headers or [_guess_header(head)], key=lambda index: filled(head[index][1]) > 1)
    return Table(head[:index], head[index], chain(head[index + 1 :], rows), bool(headers))


def _guess_header(head: Sequence[Cells]) -> int:
    """Find the first row of the usual width or wider: a column may be empty below its name."""
    widths = [filled(cells) for _, cells in head]
    counts = Counter(widths)
    usual = max(counts, key=lambda width: (counts[width], width))
    return next(index for index, width in enumerate(widths) if width == usual or width > usual > 1)


def records(table: Table, reading: ReadContext) -> Iterator[RawRow]:
    """Yield the rows. An unrecognised table gives one, for the error that will list its columns."""
    place, names = table.header
    columns = _unique(names)
    if not table.is_recognised:
        yield RawRow(place, dict.fromkeys(columns, ""))
        return
    for place, _ in table.titles:
        reading.notes.row(place, "above the header skipped")
    for place, cells in table.body:
        if len(names) > 1 and [cell.lstrip("\ufeff") for cell in cells] == names:
            reading.notes.row(place, "skipped, repeating the header")
        else:
            values = {name: cells[i] if i < len(cells) else "" for name, i in columns.items()}
            yield RawRow(place, values)


def _unique(names: Sequence[str]) -> dict[str, int]:
    """Return each named column's index.

    A repeat gets spaces, and is refused later if it is needed.
    """
    columns: dict[str, int] = {}
    for index, name in enumerate(names):
        if name.strip():
            while name in columns:
                name += " "
            columns[name] = index
    return columns
