"""JSON and JSON Lines, a row at a time. Either extension may hold either form."""

import json
import re
from collections.abc import Iterator
from typing import IO

from cloud_agents.data.notes import Place
from cloud_agents.data.readers.record import MAX_ROW_CHARACTERS, RawRow, ReadContext
from cloud_agents.errors import DataError
from cloud_agents.system.text import open_text

MAX_NESTING = 64

_BLOCK = 1 << 16
# Files that were joined together have a byte-order mark at each seam.
_SPACE = re.compile(r"[\s\ufeff]*")
_WRAPPED_LIST = re.compile(r'\{\s*"(data|rows|examples|train)"\s*:\s*\[(?=\s*\{)')


class JsonNumber(str):
    """This is a JSON number as it was typed, which is what it means as a text."""


def _constant(name: str) -> JsonNumber | None:
    return None if name == "NaN" else JsonNumber(name)  # NaN is how pandas writes an empty cell.


DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber, parse_constant=_constant)


def read_json(stream: IO[bytes], reading: ReadContext) -> Iterator[RawRow]:
    scanner = _Scanner(open_text(stream, reading.encoding), reading)
    while scanner.peek():
        if scanner.skip("["):
            yield from _list_of_rows(scanner)
        elif scanner.take(_WRAPPED_LIST):
            yield from _list_of_rows(scanner)
            scanner.expect("}", "the list of rows must be the only thing in its object.")
        else:
            yield scanner.row()
            scanner.skip(",")


def _list_of_rows(scanner: "_Scanner") -> Iterator[RawRow]:
    while scanner.peek() not in ("]", ""):
        yield scanner.row()
        if not scanner.skip(","):
            break
    scanner.expect("]", "a comma or the closing ] is missing. Is the file cut off?")


class _Scanner:
    """This is a window on the text, which `json` needs in one piece only for each row."""

    def __init__(self, text: IO[str], reading: ReadContext) -> None:
        self._text = text
        self._reading = reading
        self._buffer = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """Moves to the next character that is not a space, and returns it; "" at the end."""
        while True:
            self.take(_SPACE)
            if len(self._buffer) - self._position >= _BLOCK // 2 or not self._extend(_BLOCK):
                return self._buffer[self._position : self._position + 1]

    def take(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self._buffer, self._position):
            self._advance(match.end())
        return match is not None

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def expect(self, character: str, problem: str) -> None:
        if not self.skip(character):
            raise self._error(problem)

    def row(self) -> RawRow:
        if self.peek() != "{":
            found = self._buffer[self._position : self._position + 20].partition("\n")[0]
            raise self._error(
                f'expected a row such as {{"text": "..."}}, but found {found!r}. Fix or remove it.'
            )
        place = Place(self._line)
        cells, end = self._decode()
        if end - self._position > MAX_ROW_CHARACTERS:
            raise self._reading.too_long(place)
        if _is_too_deep(cells):
            raise self._too_deep()
        if self._buffer.find("Infinity", self._position, end) >= 0:
            self._reading.notes.newly_read["the number Infinity"] = 3
        self._advance(end)
        return RawRow(place, cells)

    def _decode(self) -> tuple[dict[str, object], int]:
        while True:
            try:
                return DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self._too_deep() from None
            except json.JSONDecodeError as error:
                held = len(self._buffer) - self._position
                # No token spans lines, so more text cannot fix a fault before a line's end.
                is_certain = self._buffer.find("\n", error.pos) >= 0
                if not is_certain and held > MAX_ROW_CHARACTERS:
                    raise self._reading.too_long(Place(self._line)) from None
                if is_certain or not self._extend(held):
                    raise self._invalid(error) from None

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _extend(self, size: int) -> bool:
        if more := self._text.read(size):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _error(self, problem: str) -> DataError:
        return self._reading.error(Place(self._line), problem)

    def _too_deep(self) -> DataError:
        return self._error(f"the row is nested more than {MAX_NESTING} levels deep. Flatten it.")

    def _invalid(self, error: json.JSONDecodeError) -> DataError:
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        before = self._buffer[max(self._position, error.pos - 30) : error.pos]
        return self._error(
            f"the row is not valid JSON: {error.msg.removesuffix(' at')}, on line {line} "
            f"after {before!r}. Fix or remove the row."
        )


def _is_too_deep(cells: dict[str, object]) -> bool:
    level: list[object] = [cells]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
