"""A checkpoint as shards, which are safetensors files, and back."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.checkpoints.tensor_file import header
from cloud_agents.engine.optimizer import in_optimizer_order
from cloud_agents.errors import BadResultError
from cloud_agents.jobs import SHARD_FORMAT, Shard

RECORD, JOURNAL = "cloud_agents.record", "cloud_agents.journal."

Layer = dict[str, Tensor]


def run_key(name: str, fingerprint: RunFingerprint) -> str:
    """What makes it the same run when its folder is gone: its name, settings and data."""
    return hashlib.sha256(
        json.dumps([name, fingerprint.settings], sort_keys=True).encode()
    ).hexdigest()


def by_layer(checkpoint: Checkpoint, journals: Mapping[str, bytes]) -> list[Layer]:
    """Return each weight with all that belongs to it.

    The first layer also has what is not a tensor.
    """
    layer_of = checkpoint.fingerprint.source.layer_of
    layers: list[Layer] = [{} for _ in range(max(layer_of.values(), default=0) + 1)]
    groups = checkpoint.optimizer["param_groups"]
    record = {"epoch": checkpoint.epoch, **checkpoint.record(), "param_groups": groups}
    texts = {RECORD: json.dumps(record).encode()} | {JOURNAL + n: t for n, t in journals.items()}
    layers[0] |= {name: torch.tensor(np.frombuffer(text, np.uint8)) for name, text in texts.items()}
    for index, name in enumerate(in_optimizer_order(checkpoint.weights)):
        layer, state = layers[layer_of.get(name, 0)], checkpoint.optimizer["state"].get(index, {})
        layer[f"weights//{name}"] = checkpoint.weights[name]
        layer |= {f"optimizer/{key}/{name}": t for key, t in state.items() if torch.is_tensor(t)}
        layer |= {f"published/{key}/{name}": t[name] for key, t in checkpoint.published.items()}
    return layers


class ShardBytes:
    """This is a shard's file, read straight from the checkpoint's.

    safetensors could only copy it.
    """

    def __init__(self, layers: Sequence[Layer], cut: range, version: int) -> None:
        tensors = {name: tensor for number in cut for name, tensor in layers[number].items()}
        about = {"format": SHARD_FORMAT, "version": version, "layers": f"{cut[0]}-{cut[-1]}"}
        start, order = header({name: (t.dtype, t.shape) for name, t in tensors.items()}, about)
        self._parts = [np.frombuffer(start, np.uint8)]
        self._parts += [tensors[name].reshape(-1).numpy().view(np.uint8) for name in order]
        self._cut, self.size = cut, sum(map(len, self._parts))

    def describe(self) -> Shard:
        digest = hashlib.sha256()
        for part in self._parts:
            digest.update(part.data)
        layers = {"first_layer": self._cut[0], "last_layer": self._cut[-1]}
        return Shard(**layers, size=self.size, sha256=digest.hexdigest())

    def read(self, start: int, length: int) -> np.ndarray:
        found = []
        for part in self._parts:
            found.append(part[max(0, start) : max(0, start + length)])
            start -= len(part)
        return np.concatenate(found)


def assemble(paths: Iterable[Path]) -> tuple[Checkpoint, dict[str, bytes]]:
    """Return the checkpoint and its journals. The tensors stay mapped from the shards' files."""
    try:
        tensors = {name: tensor for path in paths for name, tensor in load_file(path).items()}
        record = json.loads(tensors.pop(RECORD).numpy().tobytes())
        names = [name for name in tensors if name.startswith(JOURNAL)]
        journals = {n.removeprefix(JOURNAL): tensors.pop(n).numpy().tobytes() for n in names}
        fingerprint = RunFingerprint.model_validate(record["course"])
        checkpoint = Checkpoint(
            epoch=int(record["epoch"]),
            state=RunState.model_validate(record["state"]),
            fingerprint=fingerprint,
            config=record["config"],
            weights={name: tensors[f"weights//{name}"] for name in fingerprint.source.layout},
            optimizer={"state": {}, "param_groups": record["param_groups"]},
        )
        indexes = {name: index for index, name in enumerate(in_optimizer_order(checkpoint.weights))}
        for path, tensor in tensors.items():
            kind, key, name = path.split("/", 2)
            if kind == "optimizer":
                checkpoint.optimizer["state"].setdefault(indexes[name], {})[key] = tensor
            elif kind == "published":
                checkpoint.published.setdefault(key, {})[name] = tensor
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise BadResultError(f"the shards do not make a checkpoint ({error!r:.100})") from None
    return checkpoint, journals
