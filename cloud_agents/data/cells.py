"""What a cell holds: text, a truth value, or JSON, whichever format it came from."""

import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cloud_agents.data.readers.json_rows import DECODER, JsonNumber
from cloud_agents.system.text import normalise


class MalformedError(Exception):
    """The row must be fixed."""


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Return a column's name without the case and spacing that people vary."""
    return re.sub(r"[\s_\ufeff-]+", " ", normalise(name)).strip().casefold()


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | dict):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def text_of(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)) or value == []:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict):
        raise MalformedError(
            "a cell holds a list or an object where text is expected. "
            "Make it a string, or name other columns in the config."
        )
    try:
        encoded = value if isinstance(value, bytes) else str(value).encode()
        return normalise(encoded.decode())
    except UnicodeError:
        raise MalformedError(
            "a cell is not valid Unicode, as when half of an emoji is cut off. Fix the row."
        ) from None


def truth_of(value: object) -> bool | None:
    """Return the truth value, also as a table spells it, or None for anything else."""
    word = str(value).strip().lower() if isinstance(value, str | bool) else None
    return {"true": True, "false": False}.get(word or "")


def parsed(value: object) -> Any:
    """Return what JSON in a text means, since a table can hold structure only so."""
    if not isinstance(value, str) or not value.strip():
        return value
    try:
        return DECODER.decode(value)
    except (ValueError, RecursionError):
        return value


def cell_at(cells: Mapping[str, object], name: str) -> object:
    """Return a column's cell, or what a dotted name leads to in its objects and lists, or None."""
    if name in cells:
        return cells[name]
    found: object = cells
    for key in name.split("."):
        if isinstance(found := parsed(found), list):
            found = dict(zip(map(str, range(len(found))), found, strict=True))
        if not isinstance(found, Mapping):
            return None
        found = next((each for own, each in found.items() if fold(str(own)) == fold(key)), None)
    return found


def typed(value: object) -> Any:
    """Return the value as JSON means it. The readers keep numbers as they were typed."""
    if isinstance(value, JsonNumber):
        return json.loads(value)
    if isinstance(value, dict):
        return {text_of(key): typed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [typed(each) for each in value]
    if isinstance(value, bytes):
        return None  # An image or a sound.
    return value if value is None or isinstance(value, bool | int | float) else text_of(value)
