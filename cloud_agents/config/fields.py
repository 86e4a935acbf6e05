"""What the schema says about each key: that it exists, and which values it takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import SecretStr

from cloud_agents.config.schema import Group, Settings


@dataclass(frozen=True)
class Field:
    """`accepts` holds the types of a setting's values, and the words that it takes literally."""

    accepts: tuple[object, ...]

    @property
    def is_text(self) -> bool:
        return any(kind in self.accepts for kind in (str, Path, SecretStr))

    @property
    def is_optional(self) -> bool:
        return NoneType in self.accepts

    @property
    def choices(self) -> list[str]:
        return [word for word in self.accepts if isinstance(word, str)]

    @property
    def group(self) -> type[Group] | None:
        classes = (kind for kind in self.accepts if isinstance(kind, type))
        return next((kind for kind in classes if issubclass(kind, Group)), None)

    @property
    def has_keys(self) -> bool:
        return self.group is not None or dict in self.accepts

    @property
    def description(self) -> str:
        if self.has_keys:
            return "a group of settings, written as {name: value}"
        kinds = [_DESCRIPTIONS[kind] for kind in self.accepts if kind in _DESCRIPTIONS]
        return " or ".join([*kinds, *self.choices])


_DESCRIPTIONS: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    SecretStr: "text",
    Path: "a path",
    list: "a list of texts",
}


def _alternatives(annotation: object) -> Iterator[object]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from _alternatives(arguments[0])
    elif origin is Literal:
        yield from arguments
    elif origin in (Union, UnionType):
        for argument in arguments:
            yield from _alternatives(argument)
    else:
        yield origin or annotation


def _fields_of(group: type[Group], prefix: str = "") -> Iterator[tuple[str, Field]]:
    for name, info in group.model_fields.items():
        field = Field(tuple(_alternatives(info.annotation)))
        yield prefix + name, field
        if field.group:
            yield from _fields_of(field.group, f"{prefix}{name}.")


FIELDS = dict(_fields_of(Settings))
"""Every setting by its dotted key."""


def is_free_form(key: str) -> bool:
    """Whether the key lies in a group whose keys the schema leaves open, like `architecture`."""
    group, dot, _ = key.partition(".")
    return bool(dot) and group in FIELDS and dict in FIELDS[group].accepts
