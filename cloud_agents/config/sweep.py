"""From a sweep's arguments to the settings of each of its runs."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from cloud_agents.config.assignments import from_argument
from cloud_agents.config.loader import ConfigSource, load_settings
from cloud_agents.config.schema import Settings
from cloud_agents.errors import ConfigError

MAX_RUNS = 1000
LONGEST_NAME = 100
# All runs have one folder, one pool and the same agents.
SHARED = re.compile(
    r"output_dir|run_name|pool|agents|agent_\w+|ray_address|trust_remote_code|couchdb_\w+"
    r"|tensor_store|embedded_database|open_to_lan"
)


class Sweep(NamedTuple):
    """`shared` has the sweep's own `output_dir`, and each of the `runs` a folder under it."""

    shared: Settings
    runs: list[Settings]


def load_sweep(source: ConfigSource, arguments: Sequence[str]) -> Sweep:
    choices = [list(_choices(argument)) for argument in arguments]
    varied = [index for index, own in enumerate(choices) if own[1:]]
    if not varied:
        raise ConfigError("a sweep needs a setting with several values: learning_rate=1e-4,3e-4")
    if (count := math.prod(map(len, choices))) > MAX_RUNS:
        raise ConfigError(f"these make {count:,} runs, and a sweep may have {MAX_RUNS:,}")
    for key, _, _ in (each for index in varied for each in from_argument(choices[index][0])):
        if SHARED.fullmatch(key):
            raise ConfigError(f"{key} is the same for all runs of a sweep. Give it one value.")
    runs = []
    for chosen in product(*choices):
        own = [chosen[index] for index in varied]
        try:
            config = load_settings(source, chosen)
        except ConfigError as error:
            raise ConfigError(f"with {' '.join(own)}: {error}") from None
        folder = _folder_name(own)
        name = config.run_name and f"{config.run_name}-{folder}"
        runs.append(
            config.model_copy(update={"output_dir": config.output_dir / folder, "run_name": name})
        )
    return Sweep(config, runs)


def _choices(argument: str) -> Iterator[str]:
    """Split the value at each comma that is in no brackets or quotes."""
    key, equals, text = argument.partition("=")
    values, depth = [""], 0
    for piece in re.findall(r"""(?s)(?<![^,\[{:\s])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", text):
        depth += (piece in "[{(") - (piece in "]})")
        if piece == "," and depth <= 0 and key.strip() != "couchdb_password":
            values.append("")
        else:
            values[-1] += piece
    for value in dict.fromkeys(value.strip() for value in values):
        yield f"{key}{equals}{value}"


def _folder_name(arguments: Sequence[str]) -> str:
    """Return a name that any file system keeps apart from the others', and that stays the same."""
    spelt = "_".join(argument.replace("=", "-", 1) for argument in arguments)
    safe = re.sub(r"[^a-z0-9_.+-]+", "_", spelt.lower())[:LONGEST_NAME].rstrip(".")
    if safe == spelt:
        return safe
    return f"{safe}-{hashlib.sha256(ascii(list(arguments)).encode()).hexdigest()[:6]}"
