"""Checks values against the schema, and says in the user's terms which one is wrong."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from cloud_agents.config.assignments import Assignment
from cloud_agents.config.fields import FIELDS
from cloud_agents.config.schema import Settings
from cloud_agents.errors import ConfigError

_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_SECRET = ("couchdb_password", "couchdb_url")


def validate(values: Mapping[str, Any], winners: Mapping[str, Assignment]) -> Settings:
    """`winners` has the assignment that each dotted key got its value from."""
    for assignment in winners.values():
        _refuse_what_pydantic_would_take(assignment)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        details = error.errors(include_input=False)[0]
    path = [str(part) for part in details["loc"]]
    for key in (".".join(path[:2]), ".".join(path[:1])):
        if key in winners and key in FIELDS:
            raise _wrong_value(winners[key], _requirement(key, details))
    raise ConfigError(details["msg"].removeprefix("Value error, "))


def _refuse_what_pydantic_would_take(assignment: Assignment) -> None:
    key, value, _ = assignment
    if key not in FIELDS:
        return
    field = FIELDS[key]
    is_misplaced_boolean = isinstance(value, bool) and "boolean" not in field.kinds
    items = value if isinstance(value, list) else [value]
    is_blank = not items or any(isinstance(item, str) and not item.strip() for item in items)
    if is_misplaced_boolean or is_blank or any(map(_has_nul, items)):
        raise _wrong_value(assignment, field.description)


def _has_nul(value: object) -> bool:
    return isinstance(value, str) and "\0" in value


def _requirement(key: str, details: ErrorDetails) -> str:
    context = details.get("ctx", {})
    if "pattern" in context:
        return f"text that matches {context['pattern']}"
    bounds = (f"{words} {context[name]}" for name, words in _BOUNDS.items() if name in context)
    return next(bounds, FIELDS[key].description)


def _wrong_value(assignment: Assignment, requirement: str) -> ConfigError:
    key, value, origin = assignment
    if value is None:
        return ConfigError(f"{origin}: {key} has no value. Give it {requirement}, or remove it.")
    if key in _SECRET or isinstance(value, SecretStr) or not isinstance(value, str | int | float):
        return ConfigError(f"{origin}: {key} must be {requirement}.")
    return ConfigError(f"{origin}: {key} must be {requirement}, not {_quote(value)}.")


def _quote(value: str | int | float) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    # A line that is indented too far continues the value above it, and may hold a password.
    shown = re.sub(r"(?is)(password|://).*", r"\1...", value)
    return f'"{shown[:60]}"'
