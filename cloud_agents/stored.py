"""Reading a small JSON file that names its format's version."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from cloud_agents.errors import ConfigError


class Versioned(BaseModel):
    """A subclass gives its newest format as the field's default."""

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
            f"cannot read {path}: {error.strerror}. Mend that, and try again."
        ) from None
    except ValidationError:
        raise ConfigError(f"{path} {if_malformed}") from None
    if found.format > kind.model_fields["format"].default:
        raise ConfigError(f"{path} has format {found.format}: upgrade cloud-agents")
    return found
