"""Lays the sources of settings over one another, and says which value the schema refuses."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cloud_agents.config.assignments import (
    Assignment,
    UnknownKey,
    from_argument,
    from_file,
    from_mapping,
)
from cloud_agents.config.environment import from_environment
from cloud_agents.config.fields import FIELDS, expand_home, requirement
from cloud_agents.config.schema import Settings
from cloud_agents.errors import ConfigError

ConfigSource = Settings | Mapping[str, Any] | str | Path | None
Overrides = Sequence[str] | Mapping[str, Any]

_SECRET = ("couchdb_password", "couchdb_url")


def load_settings(source: ConfigSource = None, overrides: Overrides = ()) -> Settings:
    """Load the settings. `overrides` beat `source`, then the environment, `.env` and defaults.

    `source` is a YAML file, a mapping, or a `Settings`, of which the fields that were set count.
    `overrides` are `key=value` strings or a mapping, with dotted keys for groups.
    """
    ambient, given = from_environment(), [*_from_source(source), *_from_overrides(overrides)]
    if unknown := [value.text for _, value, _ in given if isinstance(value, UnknownKey)]:
        raise ConfigError("\n".join(unknown))
    chosen = _winners(given)
    if _starts_from_scratch(chosen):
        ambient = [assignment for assignment in ambient if assignment.key != "model_id"]
    winners = _winners([*ambient, *chosen.values()])
    if "model_id" in winners and winners["model_id"].value is None:
        del winners["model_id"]
    return _validate(winners)


def _from_source(source: ConfigSource) -> list[Assignment]:
    if source is None:
        return []
    if isinstance(source, Settings):
        return from_mapping(source.model_dump(exclude_unset=True), "the config")
    if isinstance(source, Mapping):
        return from_mapping(source, "the config")
    return from_file(Path(str(expand_home(str(source)))))


def _from_overrides(overrides: Overrides) -> list[Assignment]:
    if isinstance(overrides, Mapping):
        return from_mapping(overrides, "the overrides")
    return [assignment for argument in overrides for assignment in from_argument(argument)]


def _winners(assignments: Sequence[Assignment]) -> dict[str, Assignment]:
    """Keeps the last word on each key. Groups merge, and any other value replaces them whole."""
    winners: dict[str, Assignment] = {}
    for assignment in assignments:
        key, value, origin = assignment
        if value != {}:
            winners = {k: kept for k, kept in winners.items() if not k.startswith(f"{key}.")}
        group, dot, _ = key.partition(".")
        if dot and (group not in winners or winners[group].value != {}):
            winners[group] = Assignment(group, {}, origin)
        winners[key] = assignment
    return winners


def _starts_from_scratch(chosen: Mapping[str, Assignment]) -> bool:
    architecture, model = chosen.get("architecture"), chosen.get("model_id")
    if architecture is None or architecture.value is None:
        return False
    if model is not None and model.value is not None:
        raise ConfigError(
            f"architecture ({architecture.origin}) builds a new model, and model_id "
            f"({model.origin}) loads a trained one. Remove one of them, or set it to null."
        )
    return True


def _nest(winners: Mapping[str, Assignment]) -> dict[str, Any]:
    """Turns dotted keys into groups. A deep merge would keep what an override means to replace."""
    values: dict[str, Any] = {}
    for key in sorted(winners, key=lambda key: key.count(".")):
        *groups, name = key.split(".")
        parent = values
        for group in groups:
            if not isinstance(parent.get(group), dict):
                parent[group] = {}
            parent = parent[group]
        value = winners[key].value
        parent[name] = dict(value) if isinstance(value, dict) else value
    return values


def _validate(winners: Mapping[str, Assignment]) -> Settings:
    for assignment in winners.values():
        _refuse_what_pydantic_would_take(assignment)
    try:
        return Settings.model_validate(_nest(winners))
    except ValidationError as error:
        details = error.errors(include_input=False)[0]
    path = [str(part) for part in details["loc"]]
    for key in (".".join(path[:2]), ".".join(path[:1])):
        if key in winners and key in FIELDS:
            raise _wrong_value(winners[key], requirement(FIELDS[key], details))
    raise ConfigError(details["msg"].removeprefix("Value error, "))


def _refuse_what_pydantic_would_take(assignment: Assignment) -> None:
    key, value, _ = assignment
    if key not in FIELDS:
        return
    field = FIELDS[key]
    is_misplaced_boolean = isinstance(value, bool) and "boolean" not in field.kinds
    items = value if isinstance(value, list) else [value]
    is_blank = not items or any(isinstance(item, str) and not item.strip() for item in items)
    has_nul = any(isinstance(item, str) and "\0" in item for item in items)
    if is_misplaced_boolean or is_blank or has_nul:
        raise _wrong_value(assignment, field.description)


def _wrong_value(assignment: Assignment, wanted: str) -> ConfigError:
    key, value, origin = assignment
    if value is None:
        return ConfigError(f"{origin}: {key} has no value. Give it {wanted}, or remove it.")
    if key in _SECRET or not isinstance(value, str | int | float):
        return ConfigError(f"{origin}: {key} must be {wanted}.")
    return ConfigError(f"{origin}: {key} must be {wanted}, not {_quote(value)}.")


def _quote(value: str | int | float) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    # A line that is indented too far continues the value above it, and may hold a password.
    shown = re.sub(r"(?is)(password|://).*", r"\1...", value)
    return f'"{shown[:60]}"'
