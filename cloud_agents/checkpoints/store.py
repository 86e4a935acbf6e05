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


class CheckpointStore:
    """These are the checkpoints in one output folder.

    Anyone may read them, and only a term change them.
    """

    def __init__(self, root: Path) -> None:
        self._root = root

    def save(
        self, folder: TermFolder, checkpoint: Checkpoint, *, ends_epoch: bool, limit: int
    ) -> Path:
        """Write the checkpoint, and only then remove those in mid-epoch that it outdates."""
        label = f"epoch_{checkpoint.epoch}" if ends_epoch else f"step_{checkpoint.state.step}"
        name = f"{FOLDER}/checkpoint_{label}.pt"
        folder.require_space(checkpoint.size)
        with folder.writing(name) as partial:
            checkpoint.write(partial)
        for step, path in self._numbered("step")[:-limit]:
            if step != checkpoint.state.best_step:
                folder.remove(path)
        return self._root / name

    def by_step(self) -> dict[int, Path]:
        """Return the checkpoints that open, oldest first."""
        found = dict(self._numbered("step"))
        for _, path in self._numbered("epoch"):
            with suppress(DiskError):
                found[Checkpoint.read(path, verify=False).state.step] = path
        return dict(sorted(found.items()))

    def peek(self) -> Checkpoint | None:
        """Return the newest checkpoint that opens, unchecked."""
        for path in reversed(self.by_step().values()):
            with suppress(DiskError):
                return Checkpoint.read(path, verify=False)
        return None

    def newest(self, folder: TermFolder) -> Checkpoint | None:
        """Return the newest whole one. A damaged one is renamed, lest rotation keep it for new."""
        paths = list(self.by_step().values())
        unopened = [path for _, path in self._numbered("epoch") if path not in paths]
        for path in [*unopened, *reversed(paths)]:
            try:
                return Checkpoint.read(path)
            except DiskError as error:
                folder.rename(path, f"{path.name}.damaged")
                log.warning("%s. Going back to the checkpoint before it.", error)
        return None

    def find(self, which: str) -> Path:
        """Return the path for `last`, `best`, a step, a checkpoint's name or its path."""
        root = self._root
        for path in (Path(which), root / FOLDER / which, root / FOLDER / f"{which}.pt"):
            if path.suffix == ".pt" and path.is_file():
                return path
        paths, latest = self.by_step(), self.peek()
        if latest is None:
            raise ConfigError(
                f"{root} has no checkpoint. Name the run with --config or output_dir="
            )
        if which == "best" and latest.state.best_step is None:
            raise ConfigError("no checkpoint is the best, since none was evaluated. Use last.")
        named = {"last": latest.state.step, "best": latest.state.best_step}
        step = int(which) if which.isdecimal() else named.get(which)
        if step is None or step not in paths:
            names = ", ".join(path.stem for path in paths.values())
            raise ConfigError(f'{root} has no checkpoint "{which}". It has last, best, {names}.')
        return paths[step]

    def _numbered(self, kind: str) -> list[tuple[int, Path]]:
        paths = (self._root / FOLDER).glob("*.pt")
        matches = ((NAME.fullmatch(path.name), path) for path in paths)
        return sorted((int(name[2]), path) for name, path in matches if name and name[1] == kind)
