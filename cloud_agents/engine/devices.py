"""Choosing the device and the precision, and naming the numeric profile that they make."""

import gc
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Memory, Precision, Recipe
from cloud_agents.system import machine

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Every leaf tries these loss scales from the first, so that it does not depend on those before it.
FP16_SCALES = (2.0**8, 2.0**4, 1.0, 2.0**-4, 2.0**-8, 2.0**-12)
OVERFLOW_FP16 = ("gemma",)  # The activations of these families are too large for it.
# Where one of these is installed, transformers runs some models on its kernels.
KERNEL_PACKAGES = ("fla-core", "flash-linear-attention", "mamba-ssm", "causal-conv1d")
ARITHMETIC = 3  # Raise it with any change of ours that moves a result's last bits.


def choose_device(wanted: str = "auto") -> torch.device:
    """Return the device, once it has shown that it computes. torch also lists those that cannot."""
    # cuBLAS reads this as it starts, and without it does not repeat its results.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = {"auto": present[0], "cuda": "cuda:0"}.get(wanted, wanted)
    if name not in present:
        raise ConfigError(f'there is no device "{wanted}" here. Choose {" or ".join(present)}.')
    if fault := fault_of(device := torch.device(name)):
        build = "a torch that is built for CUDA 12.6 (cu126), which runs on older cards and drivers"
        remedy = (
            f"Update the driver, or install {build}" if device.type == "cuda" else "Update macOS"
        )
        raise ConfigError(
            f"torch {torch.__version__} cannot compute on {name}: {fault}\n"
            f"{remedy}. To use the CPU instead, set agent_device=cpu."
        )
    return device


def fault_of(device: torch.device) -> str | None:
    """Return why the device fails a trial operation. After some errors, CUDA fails all of them."""
    if device.type == "cpu":
        return None
    try:
        torch.ones(2, device=device).sum().item()
    except torch.OutOfMemoryError:
        return None
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        return str(error).strip().partition("\n")[0]
    return None


def choose_precision(recipe: Recipe, device: torch.device) -> Precision:
    if recipe.precision != "auto":
        return recipe.precision
    if device.type == "cpu":
        return "fp32"
    if device.type == "mps" or torch.cuda.get_device_capability(device)[0] >= 8:
        return "bf16"
    return "fp32" if recipe.architecture["model_type"].startswith(OVERFLOW_FP16) else "fp16"


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    half = None if precision == "fp32" else DTYPES[precision]
    return torch.autocast(device.type, half, bool(half))


def stored_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    """Return the type in which to load the model. Only a frozen base is in half precision."""
    return DTYPES[choose_precision(recipe, device) if recipe.lora else "fp32"]


@cache
def hardware(device: torch.device) -> str:
    """Name the device's type and class. Devices of one class run the same kernels."""
    if device.type == "cuda":
        return f"cuda {torch.cuda.get_device_name(device)}"
    cpu = torch.cpu.get_capabilities()
    name = cpu.get("cpu_name") or platform.processor()
    # Kernels cut their sums into blocks that fit these caches.
    caches = "/".join(str(cpu.get(f"{level}_cache_size", 0) // 1024) for level in ("l1d", "l2"))
    return f"{device.type} {name} {torch.backends.cpu.get_cpu_capability()} {caches} KB"


def memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return machine.memory()


def memory_in_use(device: torch.device) -> Memory:
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        return Memory(current=torch.cuda.memory_allocated(device), peak=peak)
    current, peak = machine.resident()
    return Memory(current=current, peak=peak)


def release_memory() -> None:
    """Free the models that nothing names any longer. Their modules refer to each other."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    machine.release_freed_memory()


def require_room(needed: int, device: torch.device) -> None:
    """Raise if the device is too small, since Linux would kill the process without a message."""
    if needed > memory(device):
        raise ConfigError(
            f"the weights and gradients need {needed / 1e9:.3g} GB, "
            f"and its {device.type} has {memory(device) / 1e9:.3g} GB"
        )


def libraries(recipe: Recipe | None = None, device: torch.device | None = None) -> str:
    """Name the code that decides the bits: ours, the libraries', and what changes their kernels."""
    names = ["torch", "transformers", "peft"]
    names += ["bitsandbytes"] if recipe and recipe.quantization != "none" else []
    on_cuda = device is not None and device.type == "cuda"
    found = [_versioned(name) for name in (*names, *(KERNEL_PACKAGES if on_cuda else ()))]
    tf32 = ["TF32"] if on_cuda and torch.backends.cuda.matmul.allow_tf32 else []
    return ", ".join([*filter(None, found), *tf32, f"arithmetic {ARITHMETIC}"])


@cache
def _versioned(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return f"{package} {version(package)}"
    return None


def seed(number: int, device: torch.device) -> None:
    """Seed the device. `torch.manual_seed` is slow: it records a trace for each absent device."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(number)


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


@contextmanager
def keeping_torch_state(device: torch.device) -> Iterator[None]:
    """Put back what a replica sets for the whole process, which is a user's program."""
    deterministic: Any = torch.utils.deterministic
    threads, mode = torch.get_num_threads(), torch.get_deterministic_debug_mode()
    fills = deterministic.fill_uninitialized_memory
    try:
        with keeping_random_state(device):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)
        deterministic.fill_uninitialized_memory = fills


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    others = range(0 if device.type == "cpu" else torch.get_device_module(device).device_count())
    kept: AbstractContextManager[None] = torch.random.fork_rng(others, device_type=device.type)
    return kept
