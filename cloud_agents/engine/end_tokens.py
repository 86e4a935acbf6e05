"""Where a model's answers end."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cloud_agents.engine.source import ModelSource


def generation_config(config: Any, base: Path | None, ends: Sequence[int]) -> Any:
    """Return the model's own, which also stops at the `ends` that training has taught it."""
    from transformers import GenerationConfig

    if base and (base / "generation_config.json").exists():
        generation = GenerationConfig.from_pretrained(base)
    else:
        generation = GenerationConfig.from_model_config(config)
    own = ends_of(generation)
    if new := [end for end in ends if end not in own]:
        generation.eos_token_id = [*own, *new]
    if generation.pad_token_id is None and ends:
        generation.pad_token_id = ends[-1]
    return generation


def end_tokens(source: ModelSource, taught: Sequence[int]) -> list[int]:
    """Return all the tokens at which the exported model stops."""
    from transformers import PreTrainedConfig

    config = PreTrainedConfig()
    config.eos_token_id = source.recipe.text_architecture.get("eos_token_id")
    return ends_of(generation_config(config, source.folder, taught))


def ends_of(generation: Any) -> list[int]:
    ends = generation.eos_token_id
    return ends if isinstance(ends, list) else [] if ends is None else [ends]
