"""A run's checkpoints together: their names, their order, and which of them to keep."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.errors import ConfigError, DiskError

FOLDER = "checkpoints"
NAME = re.compile(r"checkpoint_(epoch|step)_(\d+)\.pt")

log = logging.getLogger(__name__)


def save(folder: TermFolder, checkpoint: Checkpoint, *, ends_epoch: bool, limit: int) -> Path:
    """Write the checkpoint, and only then remove those in mid-epoch that it outdates."""
    label = f"epoch_{checkpoint.epoch}" if ends_epoch else f"step_{checkpoint.state.step}"
    name = f"{FOLDER}/checkpoint_{label}.pt"
    folder.require_space(checkpoint.size)
    with folder.writing(name) as partial:
        checkpoint.write(partial)
    for step, path in _numbered(folder.root, "step")[:-limit]:
        if step != checkpoint.state.best_step:
            folder.remove(path)
    return folder.root / name


def by_step(root: Path) -> dict[int, Path]:
    """The checkpoints that open, oldest first."""
    found = dict(_numbered(root, "step"))
    for _, path in _numbered(root, "epoch"):
        with suppress(DiskError):
            found[Checkpoint.read(path, verify=False).state.step] = path
    return dict(sorted(found.items()))


def peek(root: Path) -> Checkpoint | None:
    """The newest checkpoint that opens, unchecked."""
    for path in reversed(by_step(root).values()):
        with suppress(DiskError):
            return Checkpoint.read(path, verify=False)
    return None


def newest(folder: TermFolder) -> Checkpoint | None:
    """The newest whole checkpoint. A damaged one is renamed, lest rotation keep it for new."""
    paths = list(by_step(folder.root).values())
    unopened = [path for _, path in _numbered(folder.root, "epoch") if path not in paths]
    for path in [*unopened, *reversed(paths)]:
        try:
            return Checkpoint.read(path)
        except DiskError as error:
            folder.rename(path, f"{path.name}.damaged")
            log.warning("%s. Going back to the checkpoint before it.", error)
    return None


def find(root: Path, which: str) -> Path:
    """`last`, `best`, a step, a checkpoint's name or its path."""
    for path in (Path(which), root / FOLDER / which, root / FOLDER / f"{which}.pt"):
        if path.suffix == ".pt" and path.is_file():
            return path
    paths, latest = by_step(root), peek(root)
    if latest is None:
        raise ConfigError(f"{root} has no checkpoint. Name the run with --config or output_dir=")
    if which == "best" and latest.state.best_step is None:
        raise ConfigError("no checkpoint is the best, since none was evaluated. Use last.")
    named = {"last": latest.state.step, "best": latest.state.best_step}
    step = int(which) if which.isdecimal() else named.get(which)
    if step is None or step not in paths:
        names = ", ".join(path.stem for path in paths.values())
        raise ConfigError(f'{root} has no checkpoint "{which}". It has last, best, {names}.')
    return paths[step]


def _numbered(root: Path, kind: str) -> list[tuple[int, Path]]:
    matches = ((NAME.fullmatch(path.name), path) for path in (root / FOLDER).glob("*.pt"))
    return sorted((int(match[2]), path) for match, path in matches if match and match[1] == kind)
