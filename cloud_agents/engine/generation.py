"""A model's greedy answer to a prompt."""

from collections.abc import Sequence
from typing import Any

import torch


def answer(model: Any, tokenizer: Any, prompt: Sequence[int], max_new_tokens: int) -> str:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context and context > 0:
        prompt = prompt[-(context - 1) :]
        max_new_tokens = min(max_new_tokens, context - len(prompt))
    tokens = torch.tensor([list(prompt)], device=model.device)
    output = model.eval().generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=max_new_tokens,
        do_sample=False,
    )
    return str(tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))
