"""Generating answers in batches. transformers keeps the cache and does the stopping."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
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
from cloud_agents.work.rows import TokenRow

Tokens = NDArray[np.int32]


def generate_answers(
    model: Any,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    device: torch.device,
    on_tokens: Callable[[Tensor], None],
) -> Iterator[TokenRow]:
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
        start = inputs["input_ids"].shape[1]
        choosing = [_Choosing(sampling.choices, start)] if sampling.choices else []
        with _generating(model, sampling, most) as unwrapped:
            output = unwrapped.generate(
                **inputs, stopping_criteria=[report], logits_processor=choosing
            )
        for number, answer in enumerate(output[:, start:].cpu().numpy()):
            ends = np.flatnonzero(np.isin(answer, sampling.ends))
            row = TokenRow.uncounted(answer[: ends[0] + 1 if len(ends) else None])
            yield row.with_arrays(confidence=choosing[0].confidences[number]) if choosing else row


class _Choosing:
    """Leaves an answer only the tokens with which one of the choices goes on.

    Its confidence is the product of each token's probability among those that were left.
    """

    def __init__(self, choices: Sequence[Sequence[int]], start: int) -> None:
        self._start, self._log_probs = start, list[Tensor]()
        self._after: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for choice in choices:
            for length, token in enumerate(choice):
                self._after[tuple(choice[:length])].add(token)

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        is_barred = np.ones(logits.shape, np.bool_)
        for row, answer in zip(is_barred, tokens[:, self._start :].cpu().tolist(), strict=True):
            row[list(self._after.get(tuple(answer), [0]))] = False  # One that is over is padded.
        logits = logits.masked_fill(to_device(is_barred, logits.device), -torch.inf)
        self._log_probs.append(logits.log_softmax(-1).amax(-1))
        return logits

    @cached_property
    def confidences(self) -> NDArray[np.float32]:
        return torch.stack(self._log_probs).sum(0).exp().float().cpu().numpy()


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
