"""Every source of settings becomes the same thing: dotted keys with values and an origin."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from cloud_agents.config import trainer_names
from cloud_agents.config.data_sources import DATA_KEYS, Columns, DataSource
from cloud_agents.config.fields import (
    FIELDS,
    SOURCE_FIELDS,
    expand_home,
    interpret,
    is_free_form,
    requirement,
    untyped,
)
from cloud_agents.config.yaml_tree import Section, UnquotedText, key_for_display, parse_yaml
from cloud_agents.errors import ConfigError
from cloud_agents.system.text import NotTextError, decode

MAX_BYTES = 64 * 1024

_COMMAND_LINE = "the command line"
_MAY_BE_PATHS = (
    "model_id",
    "tokenizer",
    "chat_template",
    "data",
    "eval_data",
    "output_dir",
    "tensor_store",
    "couchdb_ca_file",
)


class Assignment(NamedTuple):
    key: str
    value: object
    origin: str


class UnknownKey(NamedTuple):
    """This takes the place of an unknown key's value, so that all such keys are told of at once."""

    text: str


def read_settings_file(path: Path) -> str:
    """Reads a small file of settings, however it was saved."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist. Check the path of the config.") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for settings. "
            "If it holds training data, name it with  data=FILE"
        )
    try:
        # Text copied from a web page has no-break spaces where spaces were meant.
        return decode(data).replace("\N{NO-BREAK SPACE}", " ")
    except NotTextError as error:
        raise ConfigError(f"{path} {error}") from None


def from_file(path: Path) -> list[Assignment]:
    document = parse_yaml(read_settings_file(path), str(path))
    if not isinstance(document, Section):
        problem = "is not a list of settings" if document else "is empty"
        raise ConfigError(f"{path} {problem}. Write one a line, such as  data: rows.jsonl")
    return from_mapping(document, str(path))


def from_mapping(mapping: Mapping[Any, object], origin: str) -> list[Assignment]:
    assignments = list(_flatten(mapping, origin, prefix=""))
    seen: dict[str, object] = {}
    for key, value, where in assignments:
        if (
            seen.setdefault(key, value) != value
            and value != {}
            and not isinstance(value, UnknownKey)
        ):
            raise ConfigError(f"{where}: {key} is given twice, under two names. Remove one.")
    full = [key for key, each in mapping.items() if trainer_names.asks_for_full(key, untyped(each))]
    for key, value, where in assignments:
        if full and key.partition(".")[0] == "lora" and value is not None:
            raise ConfigError(
                f"{where}: {key} turns LoRA on, and {full[0]} trains every weight. Remove one."
            )
    return assignments


def from_argument(argument: str) -> list[Assignment]:
    """This is one `key=value` of the command line."""
    key, equals, text = (part.strip() for part in argument.partition("="))
    if not equals or not re.fullmatch(r"[\w.-]+", key):
        # The argument is not quoted: it may be half of a password with a space in it.
        nearest = _nearest(key_for_display(key)) or "max_steps"
        raise ConfigError(
            f"An argument is not of the form key=value. Write {nearest}=VALUE with no spaces "
            "around the =, and name a config file with --config."
        )
    value: object = UnquotedText(text)
    if key == "couchdb_password":
        value = text or None
    elif text.startswith(("'", '"') if key == "prompt_template" else ("[", "{", "'", '"')):
        value = parse_yaml(text, f"the value of {key}")
    return list(_assign(key, value, _COMMAND_LINE, _COMMAND_LINE))


def _flatten(mapping: Mapping[Any, object], origin: str, prefix: str) -> Iterator[Assignment]:
    lines = mapping.lines if isinstance(mapping, Section) and origin != _COMMAND_LINE else {}
    for name, value in mapping.items():
        where = f"{origin}, line {lines[name]}" if name in lines else origin
        yield from _assign(f"{prefix}{name}", value, origin, where)


def _assign(key: str, value: object, origin: str, where: str) -> Iterator[Assignment]:
    if is_free_form(key):
        yield Assignment(key, untyped(value), where)
        return
    key = key.strip().lower().replace("-", "_")
    if (settings := trainer_names.settings_of_switch(key, untyped(value))) is not None:
        yield from (Assignment(name, each, where) for name, each in settings.items())
        return
    key, value = trainer_names.translated(key, value)
    if key not in FIELDS:
        yield Assignment(key, _unknown(key_for_display(key), where), where)
        return
    field = FIELDS[key]
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_unset=True)
    if "object" in field.kinds and isinstance(value, Mapping):
        yield Assignment(key, {}, where)
        yield from _flatten(value, origin, prefix=f"{key}.")
        return
    value = interpret(trainer_names.our_value(key, value), field)
    if key in DATA_KEYS and isinstance(value, list | Mapping | BaseModel):
        entries = value if isinstance(value, list) else [value]
        value = [_source(key, entry, origin, where) for entry in entries]
    if field.is_group and "null" in field.kinds and isinstance(value, bool):
        value = {} if value else None
    yield Assignment(key, expand_home(value) if key in _MAY_BE_PATHS else value, where)


def _source(key: str, entry: object, origin: str, where: str) -> object:
    """Return an entry of `data` or `eval_data`. A wrong one is refused with its path."""
    entry = entry.model_dump(exclude_unset=True) if isinstance(entry, BaseModel) else entry
    if not isinstance(entry, Mapping):
        return entry
    if isinstance(entry, Section) and entry.lines and origin != _COMMAND_LINE:
        where = f"{origin}, line {min(entry.lines.values())}"
    subject = f"{where}: the source {entry.get('path') or 'in ' + key}"

    def interpreted(mapping: Mapping[Any, object], prefix: str = "") -> dict[str, object]:
        values: dict[str, object] = {}
        for name, value in mapping.items():
            if not (field := SOURCE_FIELDS.get(f"{prefix}{name}")) or "." in name:
                known = ", ".join((Columns if prefix else DataSource).model_fields)
                raise ConfigError(f'{subject} has no key "{prefix}{name}". It takes {known}.')
            is_group = field.is_group and isinstance(value, Mapping)
            values[name] = interpreted(value, f"{name}.") if is_group else interpret(value, field)  # type: ignore[arg-type]
        return values

    if key == "eval_data" and "weight" in entry:
        raise ConfigError(f"{subject} has a weight, which is only for training. Remove it.")
    values = interpreted(entry)
    try:
        return DataSource.model_validate(values | {"path": expand_home(values.get("path"))})
    except ValidationError as error:
        details = error.errors(include_input=False)[0]
    name = ".".join(map(str, details["loc"]))
    raise ConfigError(f"{subject}: {name} must be {requirement(SOURCE_FIELDS[name], details)}.")


def _unknown(key: str, where: str) -> UnknownKey:
    if key in trainer_names.ADVICE:
        remedy = trainer_names.ADVICE[key]
    elif nearest := _nearest(key):
        remedy = f"Did you mean {nearest}?"
    else:
        remedy = "Remove it. docs/settings.md lists the settings."
    return UnknownKey(f'{where}: "{key}" is not a setting. {remedy}')


def _nearest(key: str) -> str | None:
    names = {name: name for name in FIELDS} | trainer_names.SAME_MEANING
    # A key that lost or gained its indentation is spelt right, but sits in the wrong group.
    leaf = key.rpartition(".")[2]
    misplaced = [name for name in FIELDS if name.rpartition(".")[2] == leaf]
    plain = (name for name in FIELDS if "." not in name)
    initials = [name for name in plain if "".join(word[0] for word in name.split("_")) == key]
    matches = misplaced or (initials if key[1:] else []) or difflib.get_close_matches(key, names)
    return names[matches[0]] if matches else None
