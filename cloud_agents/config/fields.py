"""Says which settings exist, and turns what was written for one into the kind that it takes."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import ErrorDetails

from cloud_agents.config.schema import TRUTH, Settings
from cloud_agents.config.yaml_tree import MAX_DEPTH, UnquotedText
from cloud_agents.errors import ConfigError

_NULLS = ("", "~", "null", "Null", "NULL")
_WHOLE = re.compile(r"[-+]?\d{1,18}")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?")
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_DESCRIPTIONS = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "password": "text",
    "path": "a path",
    "array": "a list of texts",
}


class Field(NamedTuple):
    """A setting takes values of these JSON Schema types or formats, or one of these words."""

    kinds: list[str]
    choices: list[str]
    is_group: bool

    @property
    def is_text(self) -> bool:
        return any(kind in self.kinds for kind in ("string", "password", "path"))

    @property
    def description(self) -> str:
        if "object" in self.kinds:
            return "a group of settings, written as {name: value}"
        kinds = [_DESCRIPTIONS[kind] for kind in self.kinds if kind in _DESCRIPTIONS]
        return " or ".join([*kinds, *self.choices])


def _fields_of(schema: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Field]]:
    for name, setting in schema["properties"].items():
        kinds: list[str] = []
        choices: list[str] = []
        members: list[tuple[str, Field]] = []
        for written in setting.get("anyOf", [setting]):
            option = _SCHEMA["$defs"].get(written.get("$ref"), written)
            if "properties" in option:
                kinds.append("object")
                members += _fields_of(option, f"{prefix}{name}.")
            elif "enum" in option or "const" in option:
                choices += option.get("enum") or [option["const"]]
            else:
                kinds.append(option.get("format", option["type"]))
        yield prefix + name, Field(kinds, choices, is_group=bool(members))
        yield from members


_SCHEMA = Settings.model_json_schema(ref_template="{model}")
FIELDS = dict(_fields_of(_SCHEMA))
"""Every setting by its dotted key."""


SOURCE_FIELDS = dict(_fields_of(_SCHEMA["$defs"]["DataSource"]))
"""Every key of an entry of `data` or `eval_data`."""


def is_free_form(key: str) -> bool:
    """Tells whether the key lies in a group whose keys are left open, like `architecture`."""
    name, dot, _ = key.partition(".")
    field = FIELDS.get(name)
    return bool(dot and field and "object" in field.kinds and not field.is_group)


def interpret(value: object, field: Field) -> object:
    if field.is_text:
        if isinstance(value, list | tuple):
            return [_as_text(item) for item in value]
        return _as_text(value)
    value = untyped(value)
    if isinstance(value, str) and value.lower() in field.choices:
        return value.lower()
    return value


def requirement(field: Field, details: ErrorDetails) -> str:
    """Say what a value that pydantic has refused must be."""
    context = details.get("ctx", {})
    if details["type"] == "value_error":
        return str(context["error"])
    if "pattern" in context:
        return f"text that matches {context['pattern']}"
    bounds = (f"{words} {context[name]}" for name, words in _BOUNDS.items() if name in context)
    return next(bounds, field.description)


def untyped(value: object, depth: int = 0) -> object:
    """Reads every bare word in the value as what it looks like."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"A setting is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, Mapping):
        return {key: untyped(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [untyped(item, depth + 1) for item in value]
    return _scalar(value) if isinstance(value, UnquotedText) else value


def _scalar(text: UnquotedText) -> object:
    """Reads a bare word. PyYAML would take 1e-4 for text, 010 for eight and 1:30 for ninety."""
    if text in _NULLS or text == "None":
        return None
    word = text.lower().replace("_", "")
    if _WHOLE.fullmatch(word):
        return int(word)
    if _NUMBER.fullmatch(word):
        return float(word)
    return TRUTH.get(word, str(text))


def _as_text(value: object) -> object:
    if isinstance(value, UnquotedText) and value in _NULLS:
        return None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if isinstance(value, str) else value


def expand_home(value: object) -> object:
    """Expands a leading `~`. `Path` would also change what follows it, such as `s3://`."""
    if isinstance(value, list):
        return [expand_home(item) if isinstance(item, str) else item for item in value]
    if isinstance(value, str) and (home := re.match(r"~[\w.-]*(?=[/\\]|$)", value)):
        with suppress(RuntimeError):
            return str(Path(home[0]).expanduser()) + value[home.end() :]
    return value
