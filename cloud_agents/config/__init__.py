"""A run's settings, and where they come from. Importing this does not import torch."""

from functools import cache

from cloud_agents.config.data_sources import Columns
from cloud_agents.config.loader import load_settings
from cloud_agents.config.schema import Lora, MultiTokenPrediction, Settings

__all__ = ["Columns", "Lora", "MultiTokenPrediction", "Settings", "load_settings", "settings"]

settings: Settings
"""The defaults, under the environment and `.env`. Loaded on first use."""


@cache
def __getattr__(name: str) -> Settings:
    if name == "settings":
        return load_settings()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
