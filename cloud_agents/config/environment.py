"""The few settings that the environment and `.env` may give."""

import io
import os
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables
from pydantic_settings import BaseSettings, SettingsConfigDict

from cloud_agents.config.assignments import Assignment, from_mapping, read_settings_file
from cloud_agents.config.fields import FIELDS
from cloud_agents.config.yaml_tree import UnquotedText, key_for_display
from cloud_agents.errors import ConfigError

DOTENV = Path(".env")
HUB_TOKEN = "HF_TOKEN"


class Environment(BaseSettings):
    """Only these are read, so that a stray `DATA` or `SEED` in a shell cannot change a run."""

    model_config = SettingsConfigDict(env_ignore_empty=True)

    couchdb_url: str | None = None
    couchdb_user: str | None = None
    couchdb_password: str | None = None
    couchdb_password_file: str | None = None
    couchdb_database: str | None = None
    couchdb_ca_file: str | None = None
    model_id: str | None = None
    batch_size: str | None = None
    gradient_accumulation_steps: str | None = None


def from_environment() -> list[Assignment]:
    """Return the assignments of `.env`, then those of the environment, which beat them."""
    ambient = Environment().model_dump(exclude_none=True)
    assignments, dotenv = [], _read_dotenv()
    if (token := dotenv.get(HUB_TOKEN.lower())) and not os.environ.get(HUB_TOKEN):
        os.environ[HUB_TOKEN] = token  # The Hub's client reads it there, here and in our agents.
    for origin, variables in {str(DOTENV): dotenv, "the environment": ambient}.items():
        for key, text in variables.items():
            if key in Environment.model_fields and text.strip():
                value = text if FIELDS[key].is_text else UnquotedText(text.strip())
                assignments += from_mapping({key: value}, f"{key.upper()} in {origin}")
    return assignments


def _read_dotenv() -> dict[str, str]:
    """Reads `.env` with python-dotenv's parser.

    `dotenv_values`, which pydantic-settings calls, would skip a line that it cannot parse, and
    expand `${...}` in a password in single quotes.
    """
    # Some people call their virtual environment .env.
    if not DOTENV.is_file():
        return {}
    variables: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(read_settings_file(DOTENV))):
        statement = binding.original.string.strip().removeprefix("export ")
        name = key_for_display(statement)
        if binding.key and binding.value is not None:
            is_literal = statement.partition("=")[2].lstrip().startswith("'")
            known = {**variables, **os.environ}
            expanded = "".join(atom.resolve(known) for atom in parse_variables(binding.value))
            variables[binding.key] = binding.value if is_literal else expanded
        elif name.lower() in (*Environment.model_fields, HUB_TOKEN.lower()):
            raise ConfigError(f"{DOTENV}: the line of {name} cannot be read. Write {name}='value'")
    return {name.lower(): text for name, text in variables.items()}
