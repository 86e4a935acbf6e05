"""Reading a small JSON file that names its format's version."""

from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ValidationError

from cloud_agents.errors import ConfigError

IDENTITY, TERMS = "run.json", ".terms"  # Every run's folder has these two.
ROWS = "data"  # It holds the rows that a program gave.


class Versioned(BaseModel):
    """A record is refused if its format is later than the `newest` that its class knows."""

    newest: ClassVar[int] = 1
    format: int


V = TypeVar("V", bound=Versioned)


def read_versioned(kind: type[V], path: Path, if_malformed: str) -> V | None:
    """Return the file's record, or None without a file. `if_malformed` follows the file's name."""
    try:
        found = kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}. Fix that, and try again."
        ) from None
    except ValidationError:
        raise ConfigError(f"{path} {if_malformed}") from None
    if found.format > kind.newest:
        raise ConfigError(f"{path} has format {found.format}: upgrade cloud-agents")
    return found
