"""One checkpoint file: a dictionary that `torch.load` opens with `weights_only=True`."""

import errno
import hashlib
import json
import zipfile
from collections import UserDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.config import Settings
from cloud_agents.errors import CloudAgentsError, ConfigError, DamagedError, DiskError
from cloud_agents.system import machine
from cloud_agents.tensor_ops import TensorOps

FORMAT = 2  # Format 1 has no `left_out` in its recipe, and is read as if that were empty.
PRIVATE_SETTINGS = {
    name for name in Settings.model_fields if name.startswith(("couchdb_", "ray_"))
} | {"pool"}
PATH_SETTINGS = ("model_id", "tokenizer", "chat_template", "data", "eval_data")


def storable(config: Settings) -> dict[str, Any]:
    """Return the settings without logins or addresses, and with paths that hold from anywhere."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(each) for each in value]
        if isinstance(value, dict):
            return value | {"path": anchored(value["path"])}
        if isinstance(value, str) and Path(value).exists():
            return str(Path(value).absolute())
        return value

    values = config.model_dump(mode="json", exclude=PRIVATE_SETTINGS)
    values["distill"]["teacher"] = anchored(config.distill.teacher)
    return values | {name: anchored(values[name]) for name in PATH_SETTINGS}


class PagedTensors(UserDict[str, Tensor]):
    """These are mapped tensors, of which only the one that was last asked for stays in memory."""

    _last = torch.empty(0)

    def __getitem__(self, name: str) -> Tensor:
        machine.page_out(self._last.data_ptr(), self._last.nbytes)
        self._last = self.data[name]
        return self._last


@dataclass
class Checkpoint:
    """`published` has the versions that agents start from, where they are not the masters."""

    epoch: int
    state: RunState
    fingerprint: RunFingerprint
    config: dict[str, Any]
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]
    published: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        found = dict(self.weights)
        for index, state in self.optimizer["state"].items():
            found |= {f"optimizer.{index}.{k}": v for k, v in state.items() if torch.is_tensor(v)}
        for version, weights in self.published.items():
            found |= {f"published.{version}.{name}": value for name, value in weights.items()}
        return found

    def settings(self, **changes: Any) -> Settings:
        """Return the settings that the run had, with some changed."""
        return Settings.model_validate(self.config | changes)

    def record(self) -> dict[str, Any]:
        """Return what a file and a set of shards both hold as JSON."""
        state, course = (each.model_dump(mode="json") for each in (self.state, self.fingerprint))
        return {"state": state, "course": course, "config": self.config}

    def write(self, path: Path) -> None:
        run = json.dumps(self.record())
        contents = {
            "format": FORMAT,
            "epoch": self.epoch,
            "step": self.state.step,
            "model_state_dict": self.weights,
            "optimizer_state_dict": self.optimizer,
            "published_state_dicts": self.published,
            "run": run,
            "sha256": self._sha256(run),
        }
        try:
            with path.open("wb") as file:
                torch.save(contents, file)
        except RuntimeError as error:  # torch's word for a write that failed
            raise OSError(f"the disk took only part of {path.name}") from error

    @classmethod
    def read(cls, path: Path, *, verify: bool = True, frugal: bool = False) -> Self:
        """Open a checkpoint. Its tensors are mapped, so without `verify` any size is quick.

        A `frugal` check does not keep in memory what it has read.
        """
        try:
            contents = torch.load(path, weights_only=True, mmap=True)
            if contents["format"] > FORMAT:
                raise ConfigError(f"{path} has format {contents['format']}: upgrade cloud-agents")
            run = json.loads(contents["run"])
            checkpoint = cls(
                contents["epoch"],
                RunState.model_validate(run["state"]),
                RunFingerprint.model_validate(run["course"]),
                run["config"],
                contents["model_state_dict"],
                contents["optimizer_state_dict"],
                contents.get("published_state_dicts", {}),
            )
            if verify and checkpoint._sha256(contents["run"], frugal) != contents["sha256"]:
                raise DamagedError(f"{path} is damaged (its hash is wrong)")
            return checkpoint
        except CloudAgentsError:
            raise
        except PermissionError:
            raise ConfigError(f"this user may not read {path}") from None
        except Exception as error:  # torch's errors do not tell damage from a lack of memory.
            cause = str(error).partition("\n")[0] or type(error).__name__
            if _is_proven_damaged(path):
                raise DamagedError(
                    f"{path} is damaged, or is no checkpoint ({cause:.100})"
                ) from None
            raise DiskError(
                f"cannot open {path} ({cause:.200}). It shows no damage, and is left as it is.\n"
                "Check the free memory, `ulimit -v` and the disk, then run the same command again."
            ) from None

    def _sha256(self, run: str, frugal: bool = False) -> str:
        tensors = PagedTensors(self.tensors()) if frugal else self.tensors()
        return hashlib.sha256((run + TensorOps.sha256(tensors)).encode()).hexdigest()


def _is_proven_damaged(path: Path) -> bool:
    """Check the archive's own sums, in little memory. An error of the system proves nothing."""
    try:
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")  # zipfile would report a failed read as damage.
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is not None
    except MemoryError:
        return False
    except OSError as error:
        return error.errno == errno.EINVAL  # The archive names a place before its own start.
    except Exception:  # A damaged archive fails in many ways.
        return True
