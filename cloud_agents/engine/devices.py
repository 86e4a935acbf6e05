"""Choosing the device and the precision, and naming the numeric profile that they make."""

import math
import os
import platform
from functools import cache
from importlib.metadata import version
from typing import Literal, NamedTuple, Self

import torch

from cloud_agents import machine
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Memory, Precision, Recipe, Run

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP16_SCALES = (2.0**8, 2.0**4, 1.0, 2.0**-4, 2.0**-8, 2.0**-12)


class PrecisionPolicy(NamedTuple):
    """A policy says in which precision a model computes, and how its loss is scaled.

    Every job tries the scales from the first, so that it does not depend on the jobs before it.
    """

    name: Precision
    loss_scales: tuple[float, ...]

    @classmethod
    def of(cls, recipe: Recipe, device: torch.device) -> Self:
        name = choose_precision(recipe.precision, device)
        return cls(name, FP16_SCALES if name == "fp16" else (1.0,))

    def autocast(self, device: torch.device) -> torch.autocast:
        half = None if self.name == "fp32" else DTYPES[self.name]
        return torch.autocast(device.type, half, bool(half))


def choose_device(wanted: str = "auto") -> torch.device:
    # cuBLAS reads this as it starts, and without it does not repeat its results.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    name = {"auto": present[0], "cuda": "cuda:0"}.get(wanted, wanted)
    if name not in present:
        raise ConfigError(f'--device: there is no "{wanted}" here. Choose {" or ".join(present)}.')
    return torch.device(name)


def choose_precision(wanted: Precision | Literal["auto"], device: torch.device) -> Precision:
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "fp16" if device.type == "mps" else "fp32"


def stored_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    """Return the type in which to load the model. Only a frozen base is in half precision."""
    return DTYPES[choose_precision(recipe.precision, device) if recipe.lora else "fp32"]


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


def memory_needed(run: Run, device: torch.device) -> int:
    """Return the bytes for weights, gradients and an inner optimizer, without activations."""
    trained = sum(map(math.prod, run.layout.values()))
    frozen_bytes = stored_dtype(run.recipe, device).itemsize * run.frozen_weights
    return bytes_per_weight(local=run.inner is not None) * trained + frozen_bytes


def bytes_per_weight(*, local: bool) -> int:
    """Return an agent's bytes for a trained weight. Local steps add two moments and a copy."""
    return 20 if local else 8


def require_room(needed: int, device: torch.device) -> None:
    """Raise if the device is too small, since Linux would kill the process without a message."""
    if needed > memory(device):
        raise ConfigError(
            f"the weights and gradients need {needed / 1e9:.3g} GB, "
            f"and its {device.type} has {memory(device) / 1e9:.3g} GB"
        )


@cache
def libraries() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))


def seed(number: int, device: torch.device) -> None:
    """Seed the device. `torch.manual_seed` is slow: it records a trace for each absent device."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(number)


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state
