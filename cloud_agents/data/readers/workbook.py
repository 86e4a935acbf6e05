"""Excel workbooks. Every visible sheet that has the columns is read."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any
from xml.parsers import expat

from cloud_agents.data.notes import Place
from cloud_agents.data.readers.record import RawRow, ReadContext
from cloud_agents.data.readers.table import Cells, filled, find_table, records
from cloud_agents.errors import DataError

MAX_UNPACKED_BYTES = 1 << 30
# openpyxl holds a whole row, all shared texts, and the other parts that it reads, in memory.
MAX_ELEMENTS, MAX_UNUSED_TEXTS = 500_000, 100_000
_READ = {"worksheet", "sst", "styleSheet", "workbook", "Types", "Relationships"}


def read_workbook(stream: IO[bytes], reading: ReadContext) -> Iterator[RawRow]:
    try:
        yield from _sheets(_open(stream, reading), reading)
    except DataError:
        raise
    # openpyxl passes on whatever zipfile, the XML parser and its own descriptors raise.
    except Exception as error:
        raise DataError(
            f"{reading.name} is not a workbook that can be read ({error}). "
            "Save it again as .xlsx without a password, or as CSV."
        ) from error


def _open(stream: IO[bytes], reading: ReadContext) -> Any:
    import openpyxl

    with zipfile.ZipFile(stream) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise DataError(f"{reading.name} unpacks to more than 1 GiB. Save it as CSV.")
        if excess := _excess(archive):
            raise DataError(f"{reading.name} has {excess}. Save it again, or as CSV.")
    # Its warnings are about styles and extensions that would be lost on saving.
    with warnings.catch_warnings(action="ignore"):
        return openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)


class _ElementCounter:
    """Counts the elements of a workbook's parts, in flat memory, until one has too many."""

    def __init__(self) -> None:
        self.texts = self.uses = self.held = 0
        self._is_first = True

    def count(self, part: IO[bytes]) -> None:
        self.held, self._is_first = 0, True
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._see
        with suppress(expat.ExpatError, StopIteration):  # A picture is no XML.
            parser.ParseFile(part)

    def _see(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        if (self._is_first and tag not in _READ) or self.held > MAX_ELEMENTS:
            raise StopIteration
        self._is_first, self.held = False, 0 if tag in ("row", "si") else self.held + 1
        self.texts += tag == "si"
        self.uses += tag == "c" and attributes.get("t") == "s"


def _excess(archive: zipfile.ZipFile) -> str | None:
    """Name what would take memory out of all proportion to the rows."""
    census = _ElementCounter()
    for member in archive.infolist():
        with archive.open(member) as part:
            census.count(part)
        if census.held > MAX_ELEMENTS:
            return f"over {MAX_ELEMENTS:,} cells or styles in one piece, in {member.filename}"
    unused = census.texts - census.uses
    return f"{unused:,} texts that no cell uses" if unused > MAX_UNUSED_TEXTS else None


def _sheets(workbook: Any, reading: ReadContext) -> Iterator[RawRow]:
    others: list[RawRow] = []
    found = False
    for sheet in workbook.worksheets:
        if not (table := find_table(_rows(sheet), reading)):
            continue
        if sheet.sheet_state != "visible":
            reading.notes.remark(f'sheet "{sheet.title}" skipped, being hidden')
        elif not table.is_recognised:
            reading.notes.remark(f'sheet "{sheet.title}" skipped, having no columns to train on')
            others += records(table, reading)
        else:
            found = True
            yield from records(table, reading)
    if others and not found:
        yield max(others, key=lambda record: len(record.cells))


def _rows(sheet: Any) -> Iterator[Cells]:
    # Some programs store a wrong size for the sheet, which would hide rows.
    sheet.reset_dimensions()
    for number, row in enumerate(sheet.iter_rows(), start=1):
        cells = [_as_shown(cell) for cell in row]
        if filled(cells):
            yield Place(number, "row", sheet.title), cells


def _as_shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).replace("_x000D_", "\r")


def _number(value: float, number_format: str) -> str:
    """Excel stores a typed 50% as 0.5, and shows 7 as 007 or 7.00 if the format says so."""
    plain = re.fullmatch(r"(0+)(?:\.(0+))?(%?)", number_format)
    if not plain:
        return f"{value:.15g}"
    digits, decimals, percent = plain.groups("")
    width = len(digits) + len(decimals) + bool(decimals)
    return f"{value * 100 if percent else value:0{width}.{len(decimals)}f}{percent}"
