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
from cloud_agents.work.rows import TokenRow, prefix_length

WORTH_SHARING = 16  # A shorter prefix saves less than a further pass costs.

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
        inputs = _inputs(model, list(alike), sampling.count, most, device)
        start = inputs["input_ids"].shape[1]
        choosing = [_ChoiceFilter(sampling.choices, start)] if sampling.choices else []
        with _generating(model, sampling, most) as unwrapped:
            output = unwrapped.generate(
                **inputs, stopping_criteria=[report], logits_processor=choosing
            )
        for number, answer in enumerate(output[:, start:].cpu().numpy()):
            ends = np.flatnonzero(np.isin(answer, sampling.ends))
            row = TokenRow.uncounted(answer[: ends[0] + 1 if len(ends) else None])
            yield row.with_arrays(confidence=choosing[0].confidences[number]) if choosing else row


class _ChoiceFilter:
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
    model: Any, prompts: Sequence[Tokens], count: int, most: int, device: torch.device
) -> dict[str, Any]:
    """Pad the prompts. Where a cache can be copied, what they share is computed only once.

    That is each distinct prompt, and a prefix of them all, which then comes before the padding.
    """
    distinct = {prompt.tobytes(): prompt for prompt in prompts}
    numbers = {key: number for number, key in enumerate(distinct)}
    picks = np.repeat([numbers[prompt.tobytes()] for prompt in prompts], count)
    longest, is_copied = max(map(len, prompts)), can_pack(model)
    shared = prefix_length([prompt[:-1] for prompt in prompts]) if is_copied and longest > 1 else 0
    window = getattr(model.config, "sliding_window", None) if shared else None
    if len(distinct) == 1 or shared < WORTH_SHARING or (window and window < longest + most):
        shared = 0  # A window would count the padding as tokens.
    both = np.zeros((2, len(distinct), longest), np.int64)
    for index, prompt in enumerate(distinct.values()):
        places = np.r_[:shared, longest - len(prompt) + shared : longest]
        both[0, index, places], both[1, index, places] = prompt, 1
    inputs: dict[str, Any] = dict(
        zip(("input_ids", "attention_mask"), to_device(both[:, picks], device), strict=True)
    )
    # transformers renamed this between the releases that we support.
    takes = inspect.signature(_unwrapped(model).forward).parameters
    name = "cache" if "cache" in takes else "past_key_values"

    def compute(rows: slice, start: int, end: int, then: NDArray[np.int64]) -> None:
        """Add these columns to the cache, and `then` pick its rows."""
        positions = np.maximum(both[1].cumsum(1) - 1, 0)[None]
        tokens, mask, at = to_device(np.concatenate([both, positions])[:, rows, :end], device)
        inputs[name] = model(
            input_ids=tokens[:, start:],
            attention_mask=mask,
            position_ids=at[:, start:],
            use_cache=True,
            logits_to_keep=1,
            **({name: inputs[name]} if start else {}),
        )[name]
        inputs[name].reorder_cache(to_device(then, device))

    has_copies = is_copied and len(picks) > len(distinct) and shared < longest - 1
    if shared:
        compute(slice(1), 0, shared, np.zeros(len(distinct if has_copies else picks), np.int64))
    if has_copies:
        compute(slice(None), shared, longest - 1, picks)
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
