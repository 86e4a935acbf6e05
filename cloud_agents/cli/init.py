"""`cloud-agents init`"""

import shlex
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

from cloud_agents.cli.reminders import reminders
from cloud_agents.errors import ConfigError


def run(arguments: Namespace) -> None:
    folder = Path(arguments.folder)
    recipe = (files(__package__) / "starter.yaml").read_text("utf-8")
    texts = {folder / "train.yaml": recipe, folder / "reminders.jsonl": reminders()}
    if taken := [path for path in texts if path.exists() or path.is_symlink()]:
        raise ConfigError(f"{taken[0]} exists, and stays as it is. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write in {folder}: {error.strerror}") from None
    there = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    print(f"Wrote {' and '.join(map(str, texts))}. Train with:")
    print(f"  {there}cloud-agents train --config train.yaml")
