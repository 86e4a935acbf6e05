"""Turns what was written for a setting into the kind of value that the setting takes."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cloud_agents.config.fields import Field
from cloud_agents.config.yaml_tree import MAX_DEPTH, Bare
from cloud_agents.errors import ConfigError

_NULLS = ("", "~", "null", "Null", "NULL")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?\d{1,18}")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?")


def interpret(value: object, field: Field) -> object:
    if field.is_text:
        if isinstance(value, list | tuple):
            return [_as_text(item) for item in value]
        return _as_text(value)
    value = untyped(value)
    if isinstance(value, str) and value.lower() in field.choices:
        return value.lower()
    return value


def untyped(value: object, depth: int = 0) -> object:
    """The value with every bare word read as what it looks like."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"A setting is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, Mapping):
        return {key: untyped(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [untyped(item, depth + 1) for item in value]
    return _scalar(value) if isinstance(value, Bare) else value


def _scalar(text: Bare) -> object:
    """Unlike YAML 1.1, this reads 1e-4 as a number, 010 as ten and 1:30 as text."""
    if text in _NULLS or text == "None":
        return None
    word = text.lower().replace("_", "")
    if _WHOLE.fullmatch(word):
        return int(word)
    if _NUMBER.fullmatch(word):
        return float(word)
    return _WORDS.get(word, str(text))


def _as_text(value: object) -> object:
    if isinstance(value, Bare) and value in _NULLS:
        return None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if isinstance(value, str) else value


def expand_home(value: object) -> object:
    """Only the `~` is rewritten: `Path` would also change what follows it, such as `s3://`."""
    if isinstance(value, list):
        return [expand_home(item) if isinstance(item, str) else item for item in value]
    if isinstance(value, str) and (home := re.match(r"~[\w.-]*(?=[/\\]|$)", value)):
        with suppress(RuntimeError):
            return str(Path(home[0]).expanduser()) + value[home.end() :]
    return value
