"""Where a model's answers end, and answering in this process."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cloud_agents.engine import devices
from cloud_agents.engine.network import Network
from cloud_agents.engine.sampling import context_of, write_answers
from cloud_agents.engine.source import ModelSource
from cloud_agents.jobs import Sampling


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


class Answerer:
    """An answerer holds a run's model as its agents do, so a quantised base stays quantised."""

    def __init__(
        self, source: ModelSource, tokenizer: Any, taught: Sequence[int], device: torch.device
    ) -> None:
        recipe, source.folder = source.recipe.replace(gradient_checkpointing=False), source.locate()
        dtype = devices.stored_dtype(recipe, device)
        self._network = Network.build(recipe, source.folder, dtype=dtype, device=device)
        self._tokenizer, self._ends = tokenizer, end_tokens(source, taught)
        self._precision, self._device = devices.PrecisionPolicy.for_device(recipe, device), device
        self.context = context_of(self._network.model.to(device).eval())

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self._network.trained().items():
            parameter.copy_(weights[name])

    @torch.no_grad()
    def answers(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        temperature: float = 0.0,
        on_tokens: Callable[[Tensor], None] = lambda _: None,
    ) -> list[str]:
        """Answer in one batch. Of a prompt that fills the model's context, the start is lost."""
        kept = [
            np.array(each[1 - self.context :] if self.context else each, np.int32)
            for each in prompts
        ]
        sampling = Sampling(
            count=1, temperature=temperature, max_new_tokens=max_new_tokens, ends=self._ends
        )
        with self._precision.autocast(self._device):
            written = write_answers(self._network, kept, sampling, self._device, on_tokens)
            return [self.text(tokens.tolist()) for tokens in written]

    def text(self, tokens: Sequence[int]) -> str:
        return decoded(self._tokenizer, tokens, self._ends)


def decoded(tokenizer: Any, tokens: Sequence[int], ends: Sequence[int]) -> str:
    """Return an answer's text, without its end."""
    body = tokens[:-1] if tokens and tokens[-1] in ends else tokens
    return str(tokenizer.decode(body, skip_special_tokens=True))
