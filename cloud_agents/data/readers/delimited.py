"""CSV and TSV. The separator is the one under which a header appears."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

from cloud_agents.data.notes import Place
from cloud_agents.data.readers.record import MAX_ROW_CHARACTERS, RawRow, ReadContext
from cloud_agents.data.readers.table import HEADER_WITHIN_ROWS, Cells, filled, find_table, records
from cloud_agents.errors import DataError
from cloud_agents.system.text import open_text

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_QUOTING = 'Put the whole cell in double quotes, and write each " inside it twice.'


@dataclass(frozen=True)
class _Dialect:
    separator: str
    padded: bool = False
    quoted: bool = True


def read_delimited(stream: IO[bytes], reading: ReadContext) -> Iterator[RawRow]:
    text = open_text(stream, reading.encoding)
    dialect = _detect(text, reading)
    reading.notes.has_semicolons = dialect.separator == ";"
    if table := find_table(_rows(text, dialect, reading), reading):
        body = _no_wider_than(len(table.header[1]), table.body, reading)
        yield from records(table._replace(body=body), reading)


def _detect(text: IO[str], reading: ReadContext) -> _Dialect:
    tables = {sep: _from_header(_Dialect(sep), text, reading) for sep in _SEPARATORS}
    separator = max(
        tables, key=lambda sep: (reading.is_header(tables[sep][0]), len(tables[sep][0]))
    )
    table = tables[separator]
    if len(table[0]) <= 1:
        # With one column, a comma in a cell separates nothing and is often left unquoted.
        return _Dialect(_NO_SEPARATOR)
    # A space after the separator is layout if the header has it, and the first row or most rows.
    header, *rows = (all(cell.startswith(" ") for cell in cells[1:2]) for cells in table)
    is_padded = header and (all(rows[:1]) or 2 * sum(rows) > len(rows))
    dialect = _Dialect(separator, padded=is_padded)
    if separator == "\t" and not _parses(text, dialect, reading):
        reading.notes.remark("its quotes do not enclose whole cells, so they are read as text")
        return replace(dialect, quoted=False)
    return dialect


def _from_header(dialect: _Dialect, text: IO[str], reading: ReadContext) -> list[list[str]]:
    """Return the likeliest header under this dialect, and the first rows below it."""
    head: list[Cells] = []
    with suppress(DataError):
        head.extend(islice(_rows(text, dialect, reading), HEADER_WITHIN_ROWS))
    table = find_table(iter(head), reading)
    return [cells for _, cells in (table.header, *table.body)] if table else [[]]


def _parses(text: IO[str], dialect: _Dialect, reading: ReadContext) -> bool:
    try:
        for _ in _rows(text, dialect, reading):
            pass
    except DataError:
        return False
    return True


def _rows(text: IO[str], dialect: _Dialect, reading: ReadContext) -> Iterator[Cells]:
    """The rows that are not empty, from the top, each with the line on which it begins."""
    place, size = Place(1), 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := text.readline(MAX_ROW_CHARACTERS + 1):
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise reading.too_long(place)
            yield line

    text.seek(0)
    # The module has one limit for the whole process, and its default is a mere 128 KiB.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(
        lines(),
        delimiter=dialect.separator,
        skipinitialspace=dialect.padded,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    try:
        for cells in reader:
            if filled(cells):
                yield place, cells
            place, size = Place(reader.line_num + 1), 0
    except csv.Error:
        raise reading.error(place, f"a quote is not closed, or is misplaced. {_QUOTING}") from None


def _no_wider_than(width: int, rows: Iterator[Cells], reading: ReadContext) -> Iterator[Cells]:
    for place, cells in rows:
        if filled(cells[width:]):
            raise reading.error(
                place,
                f"the row has {len(cells)} cells and the header {width}, "
                f"so a cell probably contains the separator. {_QUOTING}",
            )
        yield place, cells
