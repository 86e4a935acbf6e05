"""Running torch code on tensors that have no values, and counting the bytes that they would take.

torch's `FakeTensorMode` is too slow for a model of many layers, and has no answer where the code
looks at a value.
"""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")
# Tensors of up to so many values are really computed: a token's logits, and a pass's indices.
MOST_VALUES, MOST_INDICES = 2**19, 2**25
# Under autocast a GPU computes these in fp32, and a CPU does not.
IN_FP32 = {"layer_norm", "softmax", "log_softmax", "softplus", "exp", "pow", "rsqrt", "cumsum"}


class OverLimitError(Exception):
    """A trace has counted more bytes than its limit, so the rest is of no interest."""


class TracedTensor(Tensor):
    """A traced tensor has no values. It claims the CPU, so autocast and attention act as there."""

    meta: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor) -> "TracedTensor":
        traced = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=CPU
        )
        traced.meta = meta
        return traced

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented  # Only a trace can compute with it.


class TensorSignature(NamedTuple):
    """A signature is all that an operation's outputs depend on, of a tensor without values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, device: torch.device = META) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    @property
    def is_small(self) -> bool:
        is_index = self.dtype in (torch.int64, torch.int32)
        return torch.Size(self.shape).numel() <= (MOST_INDICES if is_index else MOST_VALUES)


class Trace(TorchDispatchMode):
    """In this block, whatever is large or derives from a traced tensor is traced too.

    The rest is real, so that code can look at its masks and positions. A number, an index or a
    condition that derives from a traced tensor is 0: all tokens go to the first expert.
    `peak` is the most of the `live` bytes, each time multiplied by the `factor` of that moment.
    """

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live, self.peak, self.factor, self._limit = 0, 0.0, 1.0, limit
        self._outputs: dict[Hashable, Any] = {}

    def replace_weights(self, model: nn.Module) -> None:
        """Replace the model's parameters. They are not counted, and tied ones stay tied."""
        traced = {
            p: nn.Parameter(TracedTensor(p.detach()), p.requires_grad) for p in model.parameters()
        }
        for module in model.modules():
            own = module.named_parameters(recurse=False, remove_duplicate=False)
            module._parameters.update({name: traced[each] for name, each in own})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and guarding each operation takes time.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # That only saves time.
            return self._run(op, args, kwargs or {}, is_real=TracedTensor not in types)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], *, is_real: bool) -> Any:
        if op.is_view or op is aten._unsafe_view.default:
            if is_real:
                return op(*args, **kwargs)
            return _each(TracedTensor, op(args[0].meta, *args[1:], **kwargs))
        if op._schema.is_mutable:
            if is_real:
                return op(*args, **kwargs)
            if torch.Tag.inplace_view in op.tags:
                op(*_each(_unwrapped, args), **kwargs)
                return return_and_correct_aliasing(op, args, kwargs, TracedTensor(args[0].meta))
            return kwargs["out"] if "out" in kwargs else args[0]
        if torch.Tag.data_dependent_output in op.tags:
            return op(*args, **kwargs) if is_real else torch.zeros((), dtype=args[0].dtype).item()
        if is_real and torch.Tag.dynamic_output_shape in op.tags:
            return _each(self._counted, op(*args, **kwargs))
        signatures = self._forms(op, args, kwargs)
        if is_real and all(
            signature.is_small
            for signature in _flat(signatures)
            if isinstance(signature, TensorSignature)
        ):
            return _each(self._counted, op(*args, **kwargs))
        return _each(self._made_up, signatures)

    def _forms(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the outputs' signatures. Finding them is slow, and all layers ask for the same."""
        if op is aten.index.Tensor:  # The values of a mask decide the shape.
            return _form(op(_meta(args[0]), _each(_unwrapped, args[1])))
        key = op, _each(_form, (*args, *kwargs.items()), tuple), *map(type, args)
        if key not in self._outputs:
            options = {name: _each(_meta, value) for name, value in kwargs.items()}
            options |= {"device": META} if "device" in options else {}
            shaped = _grouped_product if op is aten._grouped_mm.default else op
            self._outputs[key] = _each(_form, shaped(*_each(_meta, args), **options))
        return self._outputs[key]

    def _made_up(self, signature: TensorSignature) -> Tensor:
        if signature.is_small and not (
            signature.dtype.is_floating_point or signature.dtype.is_complex
        ):
            return self._counted(signature.empty(CPU).zero_())
        return TracedTensor(self._counted(signature.empty()))

    def _counted(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        self.live += storage.nbytes()
        weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.factor * self.live)
        if self.peak > self._limit:
            raise OverLimitError
        return tensor

    def _release(self, size: int) -> None:
        self.live -= size


class AsOnGpu(TorchFunctionMode):
    """In this block a CPU does as a GPU would, where the two keep different tensors."""

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if call is Tensor.backward:
            # torch leaves a mode for each call, and checkpointed layers run again within this one.
            with self:
                return torch.autograd.backward([get_gradient_edge(args[0])], [torch.ones(())])
        if call is functional.scaled_dot_product_attention:
            return _fused_attention(*args, **kwargs)
        is_widened = getattr(call, "__name__", "") in IN_FP32 and not kwargs.get("dtype")
        if is_widened and torch.is_autocast_enabled("cpu") and isinstance(args[0], TracedTensor):
            args = args[0].float(), *args[1:]
        return call(*args, **kwargs)


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    """Leave out what only a GPU's fused kernels can do: dropout, and values of their own width."""
    width = value.shape[-1]
    if width < key.shape[-1]:
        value = functional.pad(value, (0, key.shape[-1] - width))
    output = functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    return output[..., :width]


def _each(change: Callable[[Any], Any], value: Any, kind: type | None = None) -> Any:
    """Change the tensors or signatures in an operation's arguments or outputs."""
    if isinstance(value, (Tensor, TensorSignature)):
        return change(value)
    if isinstance(value, (list, tuple)):
        return (kind or type(value))([_each(change, each, kind) for each in value])
    return value


def _flat(outputs: Any) -> Any:
    return outputs if type(outputs) in (list, tuple) else [outputs]


def _form(tensor: Tensor) -> TensorSignature:
    return TensorSignature(tensor.shape, tensor.stride(), tensor.dtype)


def _unwrapped(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, TracedTensor) else tensor


def _meta(tensor: Tensor) -> Tensor:
    return _form(tensor).empty()


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor, *_: Any) -> Tensor:
    """This is the experts' product, whose shape torch works out only in bf16."""
    groups = ends.shape if left.ndim == right.ndim else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])
