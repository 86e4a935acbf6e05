"""Writing a safetensors file one tensor at a time. Its library needs them all in memory at once."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from cloud_agents.engine.lazy import LazyTensor
from cloud_agents.system import machine
from cloud_agents.system.files import atomic_large_file
from cloud_agents.tensor_ops import bytes_of

NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def header(
    tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]], metadata: Mapping[str, object]
) -> tuple[bytes, list[str]]:
    """Return a file's first bytes, and the order in which the tensors must follow them."""
    order = sorted(tensors, key=lambda name: -tensors[name][0].itemsize)  # So that each is aligned.
    entries: dict[str, object] = {"__metadata__": {k: str(v) for k, v in metadata.items()}}
    end = 0
    for name in order:
        dtype, shape = tensors[name]
        start, end = end, end + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, order


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor], dtype: torch.dtype) -> None:
    """Write the tensors, those of floating point in `dtype`."""
    types = {name: dtype if t.dtype.is_floating_point else t.dtype for name, t in tensors.items()}
    start, order = header({n: (types[n], t.shape) for n, t in tensors.items()}, {"format": "pt"})
    with (
        machine.keeping_no_large_blocks(),
        atomic_large_file(path) as partial,
        partial.open("wb") as file,
    ):
        file.write(start)
        for name in order:
            machine.release_freed_memory()  # Or each tensor's holes would add to the next's.
            file.write(bytes_of(tensors[name].read().to(types[name])))
