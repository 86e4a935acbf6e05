"""A frozen base in 4-bit NormalFloat with double quantisation, on bitsandbytes."""

import json
import logging
import re
import sys
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from cloud_agents.engine import files
from cloud_agents.engine.architecture import QUANTIZATION, is_within
from cloud_agents.engine.lazy import Lazy
from cloud_agents.errors import ConfigError
from cloud_agents.system import machine

STATE = ".quant_state.bitsandbytes__nf4"
PARTS = (STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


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


def quantised_weights(skeleton: Any, left_out: list[str]) -> set[str]:
    """Return the weights that transformers quantises. Experts in one tensor are not among them."""
    from transformers.quantizers.base import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = HfQuantizer.get_modules_to_not_convert(skeleton, None, skeleton._keep_in_fp32_modules)
    return {
        f"{name}.weight"
        for name in _layers(skeleton)
        if should_convert_module(name, kept) and not is_within(name, left_out)
    }


def _layers(model: Any) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    return [name for name, each in model.named_modules() if type(each) in (nn.Linear, Conv1D)]


def is_transposed(model: Any, weight: str) -> bool:
    """bitsandbytes holds every layer as a Linear, and GPT-2's Conv1D is the other way round."""
    return type(model.get_submodule(weight.rpartition(".")[0])).__name__ == "Conv1D"


def load(
    skeleton: Any, folder: Path, weights: set[str], dtype: torch.dtype, device: torch.device
) -> Any:
    """Load the model that `skeleton` outlines, with these weights in NF4.

    The files are read and not mapped, so that what has been quantised leaves memory.
    """
    from transformers import BitsAndBytesConfig

    require_library()
    _require_kernels(device)
    config = skeleton.config
    stored = json.loads((folder / "config.json").read_bytes()).get(QUANTIZATION)
    wanted = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[
            f"{re.escape(name)}$" for name in _layers(skeleton) if f"{name}.weight" not in weights
        ],
    )
    if stored:  # By this transformers knows that the files are quantised already.
        setattr(config, QUANTIZATION, wanted.to_dict())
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
    for parameter in model.parameters():  # Renamed tensors of such files come in the files' type.
        if parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.to(dtype)
    machine.release_freed_memory()
    for module in model.modules():
        # Otherwise an evaluation repacks the weights, and every later pass skips autograd.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def as_trained_on(weight: Tensor, *, transposed: bool = False) -> Tensor:
    """Return the fp32 values that a layer's weight has once it is quantised."""
    from bitsandbytes import functional

    if transposed:
        return as_trained_on(weight.T.contiguous()).T
    code = functional.quantize_4bit(weight.float(), compress_statistics=True, quant_type="nf4")
    values: Tensor = functional.dequantize_4bit(*code)
    return values


def unpacked(stored: dict[str, Lazy]) -> tuple[dict[str, Lazy], set[str]]:
    """Return a model's files with the fp32 values of what is saved in NF4, and those keys."""
    keys, tensors = {key.removesuffix(STATE) for key in stored if key.endswith(STATE)}, dict(stored)
    for key in keys:
        shape = json.loads(bytes(stored[key + STATE].read().numpy()))["shape"]
        state = {key + end: tensors.pop(key + end) for end in PARTS if key + end in stored}
        values = stored[key].then(partial(_dequantised, state), shape)
        tensors[key] = values._replace(dtype=torch.float32)
    return tensors, keys


def _dequantised(state: dict[str, Lazy], code: Tensor) -> Tensor:
    from bitsandbytes import functional

    parts = {name: each.read() for name, each in state.items()}
    whole = functional.QuantState.from_dict(parts, torch.device("cpu"))
    whole.dtype = torch.float32
    values: Tensor = functional.dequantize_4bit(code, whole)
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
