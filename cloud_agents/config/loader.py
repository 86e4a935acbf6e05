"""Lays the sources of settings over one another."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cloud_agents.config.assignments import Assignment, from_argument, from_file, from_mapping
from cloud_agents.config.environment import from_environment
from cloud_agents.config.fields import expand_home
from cloud_agents.config.schema import Settings
from cloud_agents.config.validation import validate
from cloud_agents.errors import ConfigError

Source = Settings | Mapping[str, Any] | str | Path | None
Overrides = Sequence[str] | Mapping[str, Any]


def load_settings(source: Source = None, overrides: Overrides = ()) -> Settings:
    """`overrides` beat `source`, which beats the environment, then `.env`, then the defaults.

    `source` is a YAML file, a mapping, or a `Settings`, of which the fields that were set count.
    `overrides` are `key=value` strings or a mapping, with dotted keys for groups.
    """
    ambient = from_environment()
    chosen = _winners([*_from_source(source), *_from_overrides(overrides)])
    if _starts_from_scratch(chosen):
        ambient = [assignment for assignment in ambient if assignment.key != "model_id"]
    winners = _winners([*ambient, *chosen.values()])
    if "model_id" in winners and winners["model_id"].value is None:
        del winners["model_id"]
    return validate(_nest(winners), winners)


def _from_source(source: Source) -> list[Assignment]:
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
    """The last word on each key. Groups merge, and anything else replaces what was below it."""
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
