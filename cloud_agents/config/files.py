"""Reads a small settings file, however it was saved."""

from pathlib import Path

from cloud_agents.errors import ConfigError
from cloud_agents.text import NotTextError, decode

MAX_BYTES = 64 * 1024


def read_settings_file(path: Path) -> str:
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
