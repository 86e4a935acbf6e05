"""Turns a source's records into documents and conversations, whatever their shape."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

from cloud_agents.data.notes import Notes, Place
from cloud_agents.data.readers.record import MAX_ROW_CHARACTERS, Reading, Record
from cloud_agents.data.shapes import Shape, Shapes, fold
from cloud_agents.data.turns import ASSISTANT, SYSTEM, USER, Turn
from cloud_agents.text import normalise

_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "model", "bot"), ASSISTANT),
}
_TOOL_ROLES = ("tool", "function", "function call", "observation", "ipython")
_SAMPLE_ROWS = 8


class Row(NamedTuple):
    """This is a document, which counts whole, or a conversation, of which the answers count."""

    place: Place
    content: str | list[Turn]

    @property
    def size(self) -> int:
        if isinstance(self.content, str):
            return len(self.content)
        return sum(len(turn.content) for turn in self.content)


class _UnusableError(Exception):
    """The row is well formed, but has nothing to train on. The text says what it lacks."""


class _MalformedError(Exception):
    """The row must be mended."""


def read_rows(records: Iterator[Record], shapes: Shapes, reading: Reading) -> Iterator[Row]:
    head = list(islice(records, _SAMPLE_ROWS))
    usual = tuple(dict.fromkeys(name for record in head for name in record.cells))

    @lru_cache(maxsize=256)
    def shape_of(names: tuple[str, ...]) -> Shape:
        # JSON leaves out the keys of empty cells, so such a row takes the shape of the first rows.
        return shapes.recognise(names if shapes.is_header(names) else usual, reading.name)

    for place, cells in chain(head, records):
        try:
            content = _content(cells, shape_of(tuple(cells)))
            if isinstance(content, list):
                content = _answered(content, place, reading.notes)
        except _UnusableError as reason:
            reading.notes.row(place, f"dropped, having {reason}")
            continue
        except _MalformedError as problem:
            raise reading.error(place, str(problem)) from None
        row = Row(place, content)
        if row.size > MAX_ROW_CHARACTERS:
            raise reading.too_long(place)
        yield row


def _content(cells: Mapping[str, object], shape: Shape) -> str | list[Turn]:
    def cell(column: str | None) -> object:
        return None if column is None else cells.get(column)

    if shape.text is not None:
        if not (text := _text(cell(shape.text))).strip():
            raise _UnusableError("no text")
        return text
    if shape.messages is not None:
        turns = _conversation(cell(shape.messages))
    else:
        prompt = cell(shape.prompt)
        if (details := _text(cell(shape.input))).strip():
            prompt = f"{_text(prompt)}\n\n{details}".lstrip("\n")
        turns = [*_turns(prompt, USER), *_turns(cell(shape.completion), ASSISTANT)]
    if all(turn.role != SYSTEM for turn in turns):
        turns.insert(0, Turn(SYSTEM, _text(cell(shape.system))))
    return turns


def _answered(turns: Sequence[Turn], place: Place, notes: Notes) -> list[Turn]:
    """The turns that are not empty, up to the last answer."""
    kept = [turn for turn in turns if turn.content.strip()]
    spoken = len(kept)
    while kept and kept[-1].role != ASSISTANT:
        kept.pop()
    if not kept:
        raise _UnusableError("no answer")
    if len(kept) < spoken:
        notes.row(place, "cut after the last answer")
    if all(turn.role != USER for turn in kept):
        notes.row(place, "kept, though without a prompt")
    # Spaces where a prompt meets its answer are often meant. Those at the outer ends seldom are.
    if kept[0].content.startswith(" ") or kept[-1].content.endswith(" "):
        notes.row(place, "kept as typed, with a space at the start or the end")
    return kept


def _turns(value: object, role: str) -> list[Turn]:
    """TRL lets a prompt or a completion be a list of messages."""
    if isinstance(value, list) and not _is_parts(value):
        return _conversation(value)
    return [Turn(role, _text(value))]


def _conversation(value: object) -> list[Turn]:
    if isinstance(value, str) and value.strip():
        # A table can hold a conversation only as JSON in a cell.
        with suppress(ValueError, RecursionError):
            value = json.loads(value, parse_int=str, parse_float=str)
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise _MalformedError(
            'expected a list of messages such as [{"role": "user", "content": "..."}]. '
            "Mend the row, or name other columns in the config."
        )
    return [_turn({fold(str(key)): item for key, item in message.items()}) for message in value]


def _turn(message: Mapping[str, object]) -> Turn:
    role = fold(_text(message.get("role") or message.get("from")))
    if role in _TOOL_ROLES or message.get("tool calls") or message.get("function call"):
        raise _UnusableError("tool calls, which are not supported")
    if role not in _ROLES:
        raise _MalformedError(f'a message has the role "{role}". Use system, user or assistant.')
    if "content" not in message and "value" not in message:
        raise _MalformedError('a message has no "content". Add it, or remove the message.')
    content = message.get("content")
    return Turn(_ROLES[role], _text(message.get("value") if content is None else content))


def _is_parts(items: Sequence[object]) -> bool:
    return all(isinstance(item, dict) and isinstance(item.get("text"), str) for item in items)


def _text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list) and _is_parts(value):
        value = "".join(part["text"] for part in value)
    if isinstance(value, list | dict):
        raise _MalformedError(
            "a cell holds a list or an object where text is expected. "
            "Make it a string, or name other columns in the config."
        )
    try:
        encoded = value if isinstance(value, bytes) else str(value).encode()
        return normalise(encoded.decode())
    except UnicodeError:
        raise _MalformedError(
            "a cell is not valid Unicode, as when half of an emoji is cut off. Mend the row."
        ) from None
