"""Weights in 4-bit NormalFloat with double quantisation, on bitsandbytes' kernels."""

import json
import logging
import math
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from cloud_agents.engine.architecture import is_within
from cloud_agents.engine.lazy import LazyTensor
from cloud_agents.errors import ConfigError

# A code has the packed `values` and each block's scale, under the names of bitsandbytes' files.
Code = Mapping[str, Tensor]

BYTES = 0.5 + 1 / 64 + 4 / 64 / 256  # A value, its block's scale, and that scale's scale.
STATE = ".quant_state.bitsandbytes__nf4"
PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
BLOCK, NESTED_BLOCK = 64, 256
AT_ONCE = 2**18  # Quantising takes 20 bytes a value, and is quickest within the CPU's caches.


def require_library() -> None:
    if not find_spec("bitsandbytes"):
        raise ConfigError(
            "quantization: nf4 needs bitsandbytes. Run: pip install 'cloud-agents[nf4]'\n"
            "Where it has no build, use lora with precision: bf16, or a smaller model."
        )


@cache
def import_library() -> None:
    """Import bitsandbytes, if it is there, before PEFT does, and with the Hub's kernels hidden.

    On some CPUs its import would fetch code from the Hub.
    """
    if not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hidden = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden


def is_nf4(stored: dict[str, Any]) -> bool:
    """Say whether a model's `quantization_config` is one that we can train over."""
    return bool(stored.get("load_in_4bit") and stored.get("bnb_4bit_quant_type") == "nf4")


def linear_weights(skeleton: Any, left_out: list[str]) -> list[str]:
    """Return the weights that transformers would quantise."""
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = HfQuantizer.get_modules_to_not_convert(skeleton, None, skeleton._keep_in_fp32_modules)
    return [
        f"{name}.weight"
        for name, layer in skeleton.named_modules()
        if type(layer) in (nn.Linear, Conv1D)
        and should_convert_module(name, kept)
        and not is_within(name, left_out)
    ]


def expert_weights(skeleton: Any, left_out: list[str]) -> list[str]:
    """Return the tensors that each hold a matrix of every expert of a layer.

    The attribute marks transformers' common code for experts, which takes such a tensor whole.
    """
    return [
        name
        for path, module in skeleton.named_modules()
        if hasattr(module, "is_transposed") and not is_within(path, left_out)
        for name, weight in module.named_parameters(path, recurse=False)
        if weight.ndim == 3
    ]


def is_transposed(model: Any, weight: str) -> bool:
    """bitsandbytes holds every layer as a Linear, and GPT-2's Conv1D is the other way round."""
    return type(model.get_submodule(weight.rpartition(".")[0])).__name__ == "Conv1D"


def quantise(weight: Tensor) -> Code:
    """Return the code that bitsandbytes gives the weight on a CPU with one thread."""
    from bitsandbytes import functional

    values = torch.empty(math.ceil(weight.numel() / 2), 1, dtype=torch.uint8)
    scales = torch.empty(math.ceil(weight.numel() / BLOCK))
    # Pieces that were kept to be joined would leave large holes in the heap.
    for piece, own_values, own_scales in zip(
        weight.reshape(-1).split(AT_ONCE),
        values.split(AT_ONCE // 2),
        scales.split(AT_ONCE // BLOCK),
        strict=True,
    ):
        packed, state = functional.quantize_4bit(piece.float(), blocksize=BLOCK, quant_type="nf4")
        own_values.copy_(packed)
        own_scales.copy_(state.absmax)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A sum's last bits depend on them.
    offset = scales.mean()
    torch.set_num_threads(threads)
    absmax, nested = functional.quantize_blockwise(scales - offset, blocksize=NESTED_BLOCK)
    return {
        "values": values,
        "absmax": absmax,
        "quant_map": state.code,
        "nested_absmax": nested.absmax,
        "nested_quant_map": nested.code,
        "nested_offset": offset,
    }


def dequantise(code: Code, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    from bitsandbytes import functional

    values: Tensor = functional.dequantize_4bit(code["values"], _state(code, shape, dtype))
    return values


@torch.no_grad()
def linear(inputs: Tensor, code: Code, shape: Sequence[int], bias: Tensor | None = None) -> Tensor:
    """Multiply as a linear layer does. For a few rows a GPU does so without dequantising."""
    from bitsandbytes.autograd._functions import matmul_4bit

    state = _state(code, shape, inputs.dtype)
    outputs: Tensor = matmul_4bit(inputs, code["values"], state, bias=bias)
    return outputs


def _state(code: Code, shape: Sequence[int], dtype: torch.dtype) -> Any:
    from bitsandbytes.functional import QuantState

    block = 1 << (math.ceil(math.prod(shape) / len(code["absmax"])) - 1).bit_length()
    state = QuantState(code["absmax"], torch.Size(shape), code["quant_map"], max(block, BLOCK))
    state.quant_type, state.dtype = "nf4", dtype
    if "nested_absmax" in code:
        state.nested, state.offset = True, code["nested_offset"]
        state.state2 = QuantState(code["nested_absmax"], None, code["nested_quant_map"])
        state.state2.blocksize, state.state2.dtype = NESTED_BLOCK, torch.float32
    return state


class SavedCode:
    """This is a weight that a model's files hold in NF4, under several `keys`."""

    def __init__(self, stored: Mapping[str, LazyTensor], key: str) -> None:
        keys = {"values": key} | {part: f"{key}.{part}" for part in PARTS}
        self._parts = {part: stored[each] for part, each in keys.items() if each in stored}
        self._facts = json.loads(bytes(stored[key + STATE].read().numpy()))
        self.keys = {*keys.values(), key + STATE}

    def read(self) -> Code:
        code = {part: each.read() for part, each in self._parts.items()}
        code["values"] = code["values"].view(torch.uint8).view(-1, 1)
        if "nested_absmax" in code:
            code["nested_offset"] = torch.tensor(self._facts["nested_offset"])
        return code

    @property
    def values(self) -> LazyTensor:
        shape = tuple(self._facts["shape"])
        return LazyTensor(shape, torch.float32, lambda: dequantise(self.read(), shape))


def saved_codes(stored: Mapping[str, LazyTensor]) -> dict[str, SavedCode]:
    keys = [key.removesuffix(STATE) for key in stored if key.endswith(STATE)]
    return {key: SavedCode(stored, key) for key in keys}


def require_kernels(device: torch.device) -> None:
    require_library()
    try:
        code = {part: each.to(device) for part, each in quantise(torch.ones(64, 64)).items()}
        dequantise(code, (64, 64))
    except Exception as error:  # Each of its backends fails in a way of its own.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"bitsandbytes cannot compute on {device.type} here ({cause}). Upgrade it, "
            "or use lora with precision: bf16 in place of quantization, or a smaller model."
        ) from None
