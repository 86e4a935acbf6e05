"""What CUDA does above its kernels: autocast, and the choice of a kernel for attention.

The rules are those of torch 2.11 to 2.13. Whichever kernel is chosen, the mathematics is the same,
and its name is added to the card's `attention_kernels`.
"""

from functools import partial

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.nn.attention import bias

aten = torch.ops.aten
AUTOCAST = DispatchKeySet(DispatchKey.AutocastPrivateUse1)
IN_HALF = ["linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "einsum"]
IN_HALF += ["scaled_dot_product_attention", "_scaled_dot_product_flash_attention"]
IN_FP32 = ["exp", "log", "rsqrt", "pow.Tensor_Scalar", "softplus", "layer_norm", "nll_loss"]
IN_FP32 += ["softmax.int", "log_softmax.int", "cumsum", "sum", "sum.dim_IntList"]
LOWER_RIGHT = 2


def install(device_type, card):
    """Return the libraries, which must be kept."""
    rest, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    rest.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*IN_HALF, *IN_FP32):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, partial(_cast, device_type, op, name in IN_HALF), "AutocastPrivateUse1")

    attention = Attention(card)
    library.impl("scaled_dot_product_attention", attention.choose, "AutogradPrivateUse1")
    library.impl("_scaled_dot_product_flash_attention", attention.flash, "AutogradPrivateUse1")
    library.impl("_efficient_attention_forward", attention.efficient, "AutogradPrivateUse1")
    for module in (torch.backends.cuda, bias):
        module.can_use_flash_attention = attention.suits_flash
        module.can_use_efficient_attention = attention.suits_efficient
    return rest, library


def _cast(device_type, op, to_half, *arguments, **options):
    dtype = torch.get_autocast_dtype(device_type) if to_half else torch.float32

    def cast(value):
        if isinstance(value, list):
            return list(map(cast, value))
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(dtype) if is_float and value.device.type == device_type else value

    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        return op(*map(cast, arguments), **options)


class Attention:
    def __init__(self, card):
        self.card = card

    def suits_flash(self, call):
        is_square = call.query.shape[2] == call.key.shape[2]
        return (
            self.card.capability >= (8, 0)
            and _dtype(call) in (torch.float16, torch.bfloat16)
            and call.attn_mask is None
            and call.query.shape[3] == call.value.shape[3] <= 256
            and (call.enable_gqa or call.query.shape[1] == call.key.shape[1])
            and (is_square or not call.is_causal)
        )

    def suits_efficient(self, call):
        newer = [torch.bfloat16] if self.card.capability >= (8, 0) else []
        has_type = _dtype(call) in (torch.float32, torch.float16, *newer)
        return has_type and call.query.shape[1] == call.key.shape[1]

    def choose(self, query, key, value, mask=None, dropout=0.0, is_causal=False, **options):
        grouped = options.get("enable_gqa", False)
        call = torch.backends.cuda.SDPAParams(query, key, value, mask, dropout, is_causal, grouped)
        if self.suits_flash(call):
            kernel = "flash"
        elif self.suits_efficient(call):
            kernel = "efficient" if mask is None else "efficient, with a mask"
        else:
            kernel = "math"
        self.card.attention_kernels.add(kernel)
        general = aten.scaled_dot_product_attention.default.decompose
        return general(query, key, value, mask, dropout, is_causal, **options)

    def flash(self, query, key, value, dropout=0.0, is_causal=False, _=False, *, scale=None):
        assert is_causal
        self.card.attention_kernels.add("flash")
        spare = query.new_empty(0)
        return _lower_right(query, key, value, dropout, scale), *[spare] * 3, 0, 0, *[spare] * 3

    def efficient(self, query, key, value, *more, scale=None, **_):
        dropout, mask_type = more[5:7]
        assert mask_type == LOWER_RIGHT
        self.card.attention_kernels.add("efficient")
        by_head = (each.transpose(1, 2) for each in (query, key, value))
        output = _lower_right(*by_head, dropout, scale).transpose(1, 2)
        return output, *[query.new_empty(0)] * 3, 0, 0


def _dtype(call):
    return call.query.dtype == call.key.dtype == call.value.dtype and call.query.dtype


def _lower_right(query, key, value, dropout, scale):
    rows, columns = query.shape[2], key.shape[2]
    mask = query.new_ones(rows, columns, dtype=torch.bool).tril(columns - rows)
    general = aten.scaled_dot_product_attention.default.decompose
    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        return general(query, key, value, mask, dropout, scale=scale, enable_gqa=True)
