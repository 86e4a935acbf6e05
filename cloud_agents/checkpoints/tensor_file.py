"""Writing a safetensors file one tensor at a time. Its library needs them all in memory at once."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from cloud_agents.engine.loading import Lazy
from cloud_agents.system import machine
from cloud_agents.system.files import atomic_large_file

NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_tensors(path: Path, tensors: Mapping[str, Lazy], dtype: torch.dtype) -> None:
    """Write the tensors, those of floating point in `dtype`."""
    types = {name: dtype if t.dtype.is_floating_point else t.dtype for name, t in tensors.items()}
    order = sorted(tensors, key=lambda name: -types[name].itemsize)  # So that each is aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in order:
        shape = tensors[name].shape
        start, end = end, end + types[name].itemsize * math.prod(shape)
        header[name] = {"dtype": NAMES[types[name]], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    machine.release_freed_memory()
    with (
        machine.keeping_no_large_blocks(),
        atomic_large_file(path) as partial,
        partial.open("wb") as file,
    ):
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            values = tensors[name].read().to(types[name]).reshape(-1).contiguous()
            file.write(values.view(torch.uint8).numpy().data)
