"""Choosing the device and the precision, and naming the numeric profile that they make."""

import gc
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Memory, Precision, Recipe
from cloud_agents.system import machine
from cloud_agents.transport.staging import is_discrete

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Every leaf tries these loss scales from the first, so that it does not depend on those before it.
FP16_SCALES = (2.0**8, 2.0**4, 1.0, 2.0**-4, 2.0**-8, 2.0**-12)
OVERFLOW_FP16 = "gemma"  # Its activations are too large for it, and those of its kin.
# Where one of these is installed, transformers runs some models on its kernels.
KERNEL_PACKAGES = ("fla-core", "flash-linear-attention", "mamba-ssm", "causal-conv1d")
ARITHMETIC = 4  # Raise it with any change of ours that moves a result's last bits.
# cuBLAS, cuDNN and their kin allocate for themselves, and name a status such as the last two.
OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|Invalid buffer size"
    "|_ALLOC_FAILED|_ALLOCATION_FAILED"
)
HEADROOM = 2**29  # Of a GPU's free memory, this is left to the libraries and the desktop.


def named_device(wanted: str) -> torch.device:
    """Return the device without touching it, which would take some of a GPU's memory for good."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = {"auto": present[0], "cuda": "cuda:0"}.get(wanted, wanted)
    if (other := _accelerator()) and other.type != "cuda":  # It is used only if it is named.
        present += [f"{other.type}:{index}" for index in range(torch.accelerator.device_count())]
    if name not in present:
        raise ConfigError(f'there is no device "{wanted}" here. Choose {" or ".join(present)}.')
    return torch.device(name)


def choose_device(wanted: str = "auto") -> torch.device:
    """Return the device, once it has shown that it computes. torch also lists those that cannot."""
    if fault := fault_of(device := named_device(wanted)):
        build = "a torch that is built for CUDA 12.6 (cu126), which runs on older cards and drivers"
        remedies = {"cuda": f"Update the driver, or install {build}", "mps": "Update macOS"}
        remedy = remedies.get(device.type, "Update the driver")
        raise ConfigError(
            f"torch {torch.__version__} cannot compute on {device}: {fault}\n"
            f"{remedy}. To use the CPU instead, set agent_device=cpu."
        )
    return device


def _accelerator() -> torch.device | None:
    """Return the kind of discrete GPU that this torch is built for. That starts none."""
    kind = torch.accelerator.current_accelerator()
    return kind if kind and is_discrete(kind) else None


def use(device: torch.device) -> None:
    """Prepare this thread to compute on the device.

    Triton's kernels and pinned memory go to a thread's current GPU, which at first is number 0.
    Windows' driver lends the host's memory to a full GPU, which then crawls and raises no error.
    So there torch may take only what is free now.
    """
    if not is_discrete(device):
        return
    backend = torch.get_device_module(device)
    backend.set_device(device)
    if has_windows_driver():
        free, total = backend.mem_get_info(device)
        room = min(free + backend.memory_reserved(device), total) - HEADROOM
        fraction = min(max(0.0, room / total), _given_fraction(device))
        backend.set_per_process_memory_fraction(fraction, device)


def limit(device: torch.device, size: float) -> None:
    """Have a GPU run out of memory once torch holds so many bytes of it."""
    if is_discrete(device):
        fraction = min(max(0.0, size / memory(device)), 1.0)
        torch.get_device_module(device).set_per_process_memory_fraction(fraction, device)


def has_windows_driver() -> bool:
    """Say whether this is Windows or WSL2, whose containers have its kernel too."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


@cache
def _given_fraction(device: torch.device) -> float:
    """Return the share of the memory to which the user had held this process."""
    return float(torch.get_device_module(device).get_per_process_memory_fraction(device))


def is_idle(device: torch.device) -> bool:
    """Say whether a GPU has already done all the work that it was given."""
    return is_discrete(device) and torch.get_device_module(device).current_stream(device).query()


def is_out_of_memory(error: Exception) -> bool:
    is_plain = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_plain or bool(OUT_OF_MEMORY.search(str(error)))


def fault_of(device: torch.device) -> str | None:
    """Return why the device fails a trial operation. After some errors, CUDA fails all of them."""
    if device.type == "cpu":
        return None
    try:
        torch.ones(2, device=device).sum().item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        return None if is_out_of_memory(error) else str(error).strip().partition("\n")[0]
    return None


def choose_precision(recipe: Recipe, device: torch.device) -> Precision:
    if recipe.precision != "auto":
        return recipe.precision
    if device.type == "cpu":
        return "fp32"
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8:
        return "bf16"
    configs = recipe.architecture, recipe.text_architecture
    overflows = any(OVERFLOW_FP16 in config.get("model_type", "") for config in configs)
    return "fp32" if overflows else "fp16"


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    half = None if precision == "fp32" else DTYPES[precision]
    return torch.autocast(device.type, half, bool(half))


def stored_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    """Return the type in which to load the model. Only a frozen base is in half precision."""
    return DTYPES[choose_precision(recipe, device) if recipe.lora else "fp32"]


@cache
def hardware(device: torch.device) -> str:
    """Name the device's type and class. Devices of one class run the same kernels."""
    if is_discrete(device):
        return f"{device.type} {torch.get_device_module(device).get_device_name(device)}"
    cpu = torch.cpu.get_capabilities()
    name = cpu.get("cpu_name") or platform.processor()
    # Kernels cut their sums into blocks that fit these caches.
    caches = "/".join(str(cpu.get(f"{level}_cache_size", 0) // 1024) for level in ("l1d", "l2"))
    return f"{device.type} {name} {torch.backends.cpu.get_cpu_capability()} {caches} KB"


def memory(device: torch.device) -> int:
    if is_discrete(device):
        return int(torch.get_device_module(device).get_device_properties(device).total_memory)
    return machine.memory()


def memory_in_use(device: torch.device) -> Memory:
    if is_discrete(device):  # These only read the allocator's counts, so any thread may ask.
        backend = torch.get_device_module(device)
        peak = backend.max_memory_allocated(device)
        return Memory(current=backend.memory_allocated(device), peak=peak)
    current, peak = machine.resident()
    return Memory(current=current, peak=peak)


def release_memory() -> None:
    """Free the models that nothing names any longer. Their modules refer to each other."""
    gc.collect()
    if (kind := _accelerator()) and (backend := torch.get_device_module(kind)).is_initialized():
        backend.empty_cache()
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
        with keeping_random_state(device), ExitStack() as stack:
            if is_discrete(device):
                backend = torch.get_device_module(device)
                stack.enter_context(backend.device(device))
                if has_windows_driver():
                    fraction = backend.get_per_process_memory_fraction(device)
                    stack.callback(backend.set_per_process_memory_fraction, fraction, device)
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)
        deterministic.fill_uninitialized_memory = fills


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    others = range(0 if device.type == "cpu" else torch.get_device_module(device).device_count())
    kept: AbstractContextManager[None] = torch.random.fork_rng(others, device_type=device.type)
    return kept
