"""Attention on a discrete GPU, put in a form for which torch has a fused kernel.

Flash attention needs half precision, a card since Ampere and no mask. The efficient kernel needs
as many key heads as query heads. For all else torch keeps every head's scores, without a word.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cloud_agents.transport.staging import is_discrete


@contextmanager
def fused_kernels(device: torch.device) -> Iterator[None]:
    """In this block, transformers' `sdpa` keeps key heads grouped only where that stays fused."""
    if not is_discrete(device):
        yield
        return
    from transformers import AttentionInterface

    usual = AttentionInterface()["sdpa"]
    AttentionInterface.register("sdpa", partial(_sdpa, usual))
    try:
        yield
    finally:
        AttentionInterface.register("sdpa", usual)


def _sdpa(
    usual: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *more: Any,
    **options: Any,
) -> Any:
    # With a mask, transformers ungroups the keys itself.
    if attention_mask is None and getattr(module, "num_key_value_groups", 1) > 1:
        query, key, value = _for_a_fused_kernel(query, key, value, options.get("dropout", 0.0))
        if key.shape[1] == query.shape[1]:
            module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return usual(module, query, key, value, attention_mask, *more, **options)


def after_a_prefix(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
) -> Tensor:
    """Attend causally from queries that belong to the last of the keys, with no dense mask."""
    from torch.nn.attention.bias import causal_lower_right  # It imports torch's compiler.

    query, key, value = _for_a_fused_kernel(query, key, value, dropout)
    # Given the lengths, torch would reserve host memory for two dense masks, and never use it.
    mask = causal_lower_right(0, 0)
    mask.seq_len_q, mask.seq_len_kv = query.shape[2], key.shape[2]
    is_grouped = key.shape[1] != query.shape[1]
    return functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, scale=scale, enable_gqa=is_grouped
    ).transpose(1, 2)


def as_computed(tensor: Tensor) -> Tensor:
    """Cast as autocast will. Rotary embeddings leave queries and keys in fp32, and values not."""
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def _for_a_fused_kernel(
    query: Tensor, key: Tensor, value: Tensor, dropout: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Give each query head its own keys and values, unless flash attention can run."""
    query, key, value = map(as_computed, (query, key, value))
    call = torch.backends.cuda.SDPAParams(query, key, value, None, dropout, False, True)
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and not torch.backends.cuda.can_use_flash_attention(call):
        key, value = (
            each.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for each in (key, value)
        )
    return query, key, value
