"""What spreadsheets and delimited files share: a header somewhere near the top, then rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from cloud_agents.data.notes import Place
from cloud_agents.data.readers.record import Reading, Record

HEADER_WITHIN_ROWS = 30

Cells = tuple[Place, list[str]]


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(head: Sequence[Cells], reading: Reading) -> int | None:
    """Return the index of the row with columns that can be trained on.

    A title may read "Text" too.
    """
    headers = [index for index, (_, cells) in enumerate(head) if reading.is_header(cells)]
    return max(headers, key=lambda index: filled(head[index][1]) > 1, default=None)


def guess_header(head: Sequence[Cells]) -> int:
    """Find the first row of the usual width or wider: a column may be empty below its name."""
    widths = [filled(cells) for _, cells in head]
    counts = Counter(widths)
    usual = max(counts, key=lambda width: (counts[width], width))
    return next(index for index, width in enumerate(widths) if width == usual or width > usual > 1)


def unrecognised(head: Sequence[Cells]) -> Record:
    """Return a row with the likely columns, for the error that will list them."""
    place, names = head[guess_header(head)]
    return Record(place, dict.fromkeys(_unique(names), ""))


def records(top: Sequence[Cells], body: Iterable[Cells], reading: Reading) -> Iterator[Record]:
    """`top` is the rows down to the header, and `body` those below it."""
    *titles, (_, names) = top
    for place, _ in titles:
        reading.notes.row(place, "above the header skipped")
    columns = _unique(names)
    for place, cells in body:
        if len(names) > 1 and [cell.lstrip("\ufeff") for cell in cells] == names:
            reading.notes.row(place, "skipped, repeating the header")
        else:
            values = {name: cells[i] if i < len(cells) else "" for name, i in columns.items()}
            yield Record(place, values)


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
