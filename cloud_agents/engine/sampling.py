"""Generating answers in batches. transformers keeps the cache and does the stopping."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cloud_agents.engine.architecture import context_of
from cloud_agents.engine.packing import can_pack
from cloud_agents.jobs import Sampling
from cloud_agents.transport.staging import to_device

Tokens = NDArray[np.int32]


def generate_answers(
    model: Any,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    device: torch.device,
    on_tokens: Callable[[Tensor], None],
) -> Iterator[Tokens]:
    """Yield each prompt's answers, with their end tokens. None outgrows the model's context."""
    context = context_of(model.config) or np.inf

    def room(prompt: Tokens) -> int:
        return int(min(sampling.max_new_tokens, context - len(prompt)))

    def report(tokens: Tensor, _: Tensor, **__: Any) -> Tensor:
        """This stopping criterion stops nothing. It tells of the newest tokens, which may raise."""
        on_tokens(tokens[:, -1])
        return tokens.new_zeros(len(tokens), dtype=torch.bool)

    for most, alike in groupby(prompts, room):
        inputs = _inputs(model, list(alike), sampling.count, device)
        with _generating(model, sampling, most) as unwrapped:
            output = unwrapped.generate(**inputs, stopping_criteria=[report])
        for answer in output[:, inputs["input_ids"].shape[1] :].cpu().numpy():
            ends = np.flatnonzero(np.isin(answer, sampling.ends))
            yield answer[: ends[0] + 1 if len(ends) else None].astype(np.int32)


def _inputs(
    model: Any, prompts: Sequence[Tokens], count: int, device: torch.device
) -> dict[str, Any]:
    """Pad the prompts on the left. Where a cache can be copied, each is computed only once."""
    both = np.zeros((2, len(prompts), max(map(len, prompts))), np.int64)
    for index, prompt in enumerate(prompts):
        both[0, index, -len(prompt) :], both[1, index, -len(prompt) :] = prompt, 1
    tokens, mask = to_device(both, device)
    inputs: dict[str, Any] = {
        "input_ids": tokens.repeat_interleave(count, 0),
        "attention_mask": mask.repeat_interleave(count, 0),
    }
    if count > 1 and can_pack(model) and tokens.shape[1] > 1:
        positions = to_device(np.maximum(both[1].cumsum(1) - 1, 0), device)
        # transformers renamed this between the releases that we support.
        takes = inspect.signature(_unwrapped(model).forward).parameters
        name = "cache" if "cache" in takes else "past_key_values"
        cache = model(
            input_ids=tokens[:, :-1],
            attention_mask=mask[:, :-1],
            position_ids=positions[:, :-1],
            use_cache=True,
            logits_to_keep=1,
        )[name]
        cache.batch_repeat_interleave(count)
        inputs[name] = cache
    return inputs


@contextmanager
def _generating(model: Any, sampling: Sampling, most: int) -> Iterator[Any]:
    """Replace the model's generation config. It would fill in whatever an argument leaves open."""
    from transformers import GenerationConfig

    model = _unwrapped(model)
    whole = {"do_sample": True, "temperature": sampling.temperature, "top_k": 0}
    own = model.generation_config
    model.generation_config = GenerationConfig(
        max_new_tokens=most,
        eos_token_id=sampling.ends or None,
        pad_token_id=0,
        use_cache=True,
        **(whole if sampling.temperature else {}),
    )
    try:
        yield model
    finally:
        model.generation_config = own


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model
