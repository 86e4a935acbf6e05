"""A run's checkpoints together: their names, their order, and which of them to keep."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError, DamagedError, DiskError
from cloud_agents.system.files import listing

FOLDER = "checkpoints"
NAME = re.compile(r"checkpoint_(epoch|step)_(\d+)\.pt")

log = logging.getLogger(__name__)


class CheckpointStore:
    """These are the checkpoints in one output folder.

    Anyone may read them, and only a term may change them.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._damaged: dict[Path, tuple[int, int] | None] = {}

    def save(
        self, folder: TermFolder, checkpoint: Checkpoint, config: Settings, *, ends_epoch: bool
    ) -> Path:
        """Write the checkpoint, and only then remove those that it outdates."""
        label = f"epoch_{checkpoint.epoch}" if ends_epoch else f"step_{checkpoint.state.step}"
        name, best = f"{FOLDER}/checkpoint_{label}.pt", checkpoint.state.best_step
        folder.require_space(checkpoint.size)
        with folder.writing(name) as partial:
            checkpoint.write(partial)
            while self._damaged:  # Rotation would take them for newer than this one.
                path, stamp = self._damaged.popitem()
                if stamp and _stamp(path) == stamp:  # The user may have fixed or removed it.
                    folder.set_aside(path, ".damaged")
        for step, path in self._numbered("step")[: -config.save_total_limit]:
            if step != best:
                folder.remove(path)
        for _, path in self._numbered("epoch")[: -config.keep_epochs] if config.keep_epochs else ():
            if _step_of(path) != best:
                folder.remove(path)
        return self._root / name

    def paths(self) -> list[Path]:
        return [path for kind in ("epoch", "step") for _, path in self._numbered(kind)]

    def unreadable(self) -> list[Path]:
        """Return the files that have a checkpoint's name, and do not open as one."""
        return [path for path in self.paths() if not _opened(path)]

    def by_step(self) -> dict[int, Path]:
        """Return the checkpoints whose step can be told, oldest first."""
        found = dict(self._numbered("step"))
        found |= {step: path for _, path in self._numbered("epoch") if (step := _step_of(path))}
        return dict(sorted(found.items()))

    def peek(self) -> Checkpoint | None:
        """Return the newest checkpoint that opens, unchecked."""
        return next(filter(None, map(_opened, reversed(self.by_step().values()))), None)

    def newest(self) -> Checkpoint | None:
        """Return the newest whole one. The next `save` sets aside any that proved damaged."""
        paths = list(self.by_step().values())
        unopened = [path for _, path in self._numbered("epoch") if path not in paths]
        self._damaged = {}
        for path in [*unopened, *reversed(paths)]:
            try:
                return Checkpoint.read(path)
            except DamagedError as error:
                self._damaged[path] = _stamp(path)
                log.warning("%s. Going back to the checkpoint before it.", error)
        return None

    def require_none(self) -> None:
        """Refuse to start from step 0 over checkpoints, even if none of them is whole."""
        if self.paths():
            raise DamagedError(
                f"every checkpoint in {self._root / FOLDER} is damaged. Put a good copy there, "
                "or start anew: choose another output_dir, or delete this one."
            )

    def find(self, which: str) -> Path:
        """Return the path for `last`, `best`, a step, a checkpoint's name or its path."""
        root = self._root
        for path in (Path(which), root / FOLDER / which, root / FOLDER / f"{which}.pt"):
            if path.suffix == ".pt" and path.is_file():
                return path
        paths, latest = self.by_step(), self.peek()
        if latest is None:
            self.require_none()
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
        paths = listing(self._root / FOLDER)
        matches = ((NAME.fullmatch(path.name), path) for path in paths)
        return sorted((int(name[2]), path) for name, path in matches if name and name[1] == kind)


def _opened(path: Path) -> Checkpoint | None:
    """Return it unchecked, unless it is damaged, or a run's rotation has just removed it."""
    try:
        return Checkpoint.read(path, verify=False)
    except DiskError as error:
        if isinstance(error, DamagedError) or not path.exists():
            return None
        raise


def _step_of(path: Path) -> int | None:
    return checkpoint.state.step if (checkpoint := _opened(path)) else None


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        stat = path.stat()
        return stat.st_ino, stat.st_mtime_ns
    return None
