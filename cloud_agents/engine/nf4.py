"""A frozen base in 4-bit NormalFloat with double quantisation, on bitsandbytes."""

import json
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from cloud_agents.engine import files
from cloud_agents.errors import ConfigError
from cloud_agents.system import machine

KEY = "quantization_config"
STATE = ".quant_state.bitsandbytes__nf4"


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


def quantised_layers(model: Any) -> dict[str, Any]:
    """Return the layers that transformers would quantise. Experts in one tensor are not layers."""
    from transformers.pytorch_utils import Conv1D

    output = {id(module) for module in model.get_output_embeddings().modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and not (id(module) in output or module.weight.requires_grad)
    }


def load(skeleton: Any, folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    """Load the model that `skeleton` outlines, and quantise each tensor as it is read.

    The files are read and not mapped, so that what has been quantised leaves memory.
    """
    from transformers import BitsAndBytesConfig

    require_library()
    _require_kernels(device)
    config, stored = skeleton.config, json.loads((folder / "config.json").read_bytes()).get(KEY)
    wanted = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=stored and stored.get("llm_int8_skip_modules"),
    )
    if stored:  # By this transformers knows that the files are quantised already.
        setattr(config, KEY, wanted.to_dict())
    with machine.keeping_no_large_blocks(), ExitStack() as stack:
        slices: dict[str, Any] = {}
        for path in files.weight_files(folder):
            file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            slices |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        model = type(skeleton).from_pretrained(
            None,
            config=config,
            state_dict=slices,
            dtype=dtype,
            device_map={"": device},
            quantization_config=None if stored else wanted,
            use_kernels=False,
        )
    machine.release_freed_memory()
    for module in model.modules():
        # Otherwise an evaluation repacks the weights, and every later pass skips autograd.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def as_trained_on(weight: Tensor) -> Tensor:
    """Return the fp32 values that a layer's weight has once it is quantised."""
    from bitsandbytes import functional

    code = functional.quantize_4bit(weight.float(), compress_statistics=True, quant_type="nf4")
    values: Tensor = functional.dequantize_4bit(*code)
    return values


def stored_shape(state: Tensor) -> tuple[int, ...]:
    """Return the shape of a weight that is saved in NF4, from its packed state."""
    return tuple(json.loads(bytes(state.numpy()))["shape"])


def dequantised(code: Tensor, state: Mapping[str, Callable[[], Tensor]]) -> Tensor:
    """Return the fp32 values of a weight that is saved in NF4. `state` reads its other parts."""
    from bitsandbytes import functional

    parts = {name: read() for name, read in state.items()}
    unpacked = functional.QuantState.from_dict(parts, torch.device("cpu"))
    unpacked.dtype = torch.float32
    values: Tensor = functional.dequantize_4bit(code, unpacked)
    return values


def _require_kernels(device: torch.device) -> None:
    try:
        as_trained_on(torch.ones(64, 64, device=device))
    except Exception as error:  # Each of its backends fails in a way of its own.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"bitsandbytes cannot compute on {device.type} here ({cause}). Upgrade it, "
            "or use lora with precision: bf16 in place of quantization, or a smaller model."
        ) from None
