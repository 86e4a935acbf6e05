"""Train language models on machines that come and go, and get the same model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cloud_agents import scores
    from cloud_agents.api import evaluate, export, generate, train

__version__ = "0.3.0"
__all__ = ["evaluate", "export", "generate", "scores", "train"]


def __getattr__(name: str) -> Any:
    """Import the functions when they are first used, so that importing the package is instant."""
    if name == "scores":
        return import_module(f"{__name__}.scores")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cloud_agents import api

    return getattr(api, name)
