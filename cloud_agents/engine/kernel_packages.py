"""The packages on whose kernels transformers runs a hybrid model's layers, where they are there."""

import inspect
import re
import sys
from contextlib import suppress
from typing import NamedTuple, Self

import torch
from torch import nn

from cloud_agents.transport.staging import is_discrete

# These are the names for `import`, and for pip.
PACKAGES = {
    "fla": "flash-linear-attention",
    "mamba_ssm": "mamba-ssm",
    "causal_conv1d": "causal-conv1d",
}
# So transformers marks a function that a package replaces. Its own warning comes only once in a
# process, and on a CPU too, and it says nothing where the package is used.
REPLACED = re.compile(r'_with_fallback\(\s*"\w+",\s*"(\w+)"[^)]*\)\s*def (\w+)')


class KernelPackages(NamedTuple):
    """These are pip's names of the packages that a model uses, and of those that it lacks."""

    used: list[str]
    missing: list[str]

    @classmethod
    def for_model(cls, model: nn.Module, device: torch.device) -> Self:
        """They need Linux and a GPU. transformers has by now imported each one that works."""
        if not (is_discrete(device) and sys.platform == "linux"):
            return cls([], [])
        layers = {type(module) for module in model.modules()}
        wanted = {name for layer in layers for name in _packages_of(layer)}
        names = [(name, project) for name, project in PACKAGES.items() if name in wanted]
        used = [project for name, project in names if sys.modules.get(name)]
        return cls(used, [project for _, project in names if project not in used])

    @property
    def advice(self) -> str | None:
        if not self.missing:
            return None
        return (
            "Some of this model's layers run on a much slower fallback. For faster kernels, with "
            "which bit_exact is false, run this on the agent's machine and start it again: "
            f"pip install --no-build-isolation {' '.join(self.missing)}"
        )

    @property
    def inexact(self) -> str | None:
        """They choose their kernels by timing them, or add in no fixed order."""
        names = " and ".join(self.used)
        return f"the kernels of {names} may not repeat their bits" if names else None


def _packages_of(layer: type) -> set[str]:
    """Return those of the class's file, if it calls such a function. They call each other too."""
    with suppress(OSError, TypeError):  # Not every class has a source file.
        if replaced := REPLACED.findall(inspect.getsource(sys.modules[layer.__module__])):
            code = inspect.getsource(layer)
            if any(f"{function}(" in code for _, function in replaced):
                return {package for package, _ in replaced}
    return set()
