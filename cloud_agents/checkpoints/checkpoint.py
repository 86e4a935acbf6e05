"""One checkpoint file: a dictionary that `torch.load` opens with `weights_only=True`."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cloud_agents.checkpoints.state import Course, RunState
from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError, DiskError
from cloud_agents.tensor_ops import TensorOps

FORMAT = 1
PRIVATE_SETTINGS = {name for name in Settings.model_fields if name.startswith(("couchdb_", "ray_"))}
PATH_SETTINGS = ("model_id", "tokenizer", "data", "eval_data")


def storable(config: Settings) -> dict[str, Any]:
    """The settings without logins or addresses, and with paths that hold from anywhere."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(each) for each in value]
        return str(Path(value).absolute()) if value and Path(value).exists() else value

    values = config.model_dump(mode="json", exclude=PRIVATE_SETTINGS)
    return values | {name: anchored(values[name]) for name in PATH_SETTINGS}


@dataclass
class Checkpoint:
    epoch: int
    state: RunState
    course: Course
    config: dict[str, Any]
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in _tensors(self.weights, self.optimizer).values())

    def settings(self, **changes: Any) -> Settings:
        """The settings that the run had, with some changed."""
        return Settings.model_validate(self.config | changes)

    def write(self, path: Path) -> None:
        run = json.dumps(
            {
                "state": self.state.model_dump(mode="json"),
                "course": self.course.model_dump(mode="json"),
                "config": self.config,
            }
        )
        contents = {
            "format": FORMAT,
            "epoch": self.epoch,
            "step": self.state.step,
            "model_state_dict": self.weights,
            "optimizer_state_dict": self.optimizer,
            "run": run,
            "sha256": _sha256(run, self.weights, self.optimizer),
        }
        try:
            with path.open("wb") as file:
                torch.save(contents, file)
        except RuntimeError as error:  # torch's word for a write that failed
            raise OSError(f"the disk took only part of {path.name}") from error

    @classmethod
    def read(cls, path: Path, *, verify: bool = True) -> Self:
        """The tensors are mapped, not read, so without `verify` this is quick at any size."""
        try:
            contents = torch.load(path, weights_only=True, mmap=True)
            if contents["format"] > FORMAT:
                raise ConfigError(f"{path} has format {contents['format']}: upgrade cloud-agents")
            weights, optimizer = contents["model_state_dict"], contents["optimizer_state_dict"]
            if verify and _sha256(contents["run"], weights, optimizer) != contents["sha256"]:
                raise ValueError("its hash is wrong")
            run = json.loads(contents["run"])
            state = RunState.model_validate(run["state"])
            course = Course.model_validate(run["course"])
            return cls(contents["epoch"], state, course, run["config"], weights, optimizer)
        except ConfigError:
            raise
        except PermissionError:
            raise ConfigError(f"this user may not read {path}") from None
        except Exception as error:  # A damaged archive fails in many ways.
            cause = str(error).partition("\n")[0]
            raise DiskError(f"{path} is damaged, or is no checkpoint ({cause:.100})") from None


def _tensors(weights: dict[str, Tensor], optimizer: dict[str, Any]) -> dict[str, Tensor]:
    return weights | {
        f"optimizer.{index}.{name}": value
        for index, state in optimizer["state"].items()
        for name, value in state.items()
        if isinstance(value, Tensor)
    }


def _sha256(run: str, weights: dict[str, Tensor], optimizer: dict[str, Any]) -> str:
    tensors = TensorOps.sha256(_tensors(weights, optimizer))
    return hashlib.sha256((run + tensors).encode()).hexdigest()
