"""A device that computes on the CPU, and refuses what a CUDA card would refuse or get wrong.

Its tensors are plain ones of torch's spare backend, over memory of the host. So `.to()`, `.data`,
tied weights and autograd's device thread work as they do on CUDA, and torch itself refuses
`.numpy()`. It also refuses operands on two devices, a second thread, a race between streams, and
more memory than it has. This module is the device's own, as `torch.cuda` is CUDA's.

`install` changes the process for good, so tests reach it through `stand_in_process`.
"""

import sys
import threading
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support import stand_in_kernels
from tests.support.stand_in_streams import Event, Stream, refusals, refuse, stream

__all__ = ["Event", "Stream", "refusals", "stream"]

NAME = "standin"
CPU, ON_CPU = torch.device("cpu"), DispatchKeySet(DispatchKey.CPU)
aten = torch.ops.aten
COPIES = ["copy_", "_to_copy"]
# These have no kernel for the CPU alone, and torch's general ones need hooks that Python lacks.
GENERAL = [*COPIES, "convolution", "convolution_backward"]
TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}

card = SimpleNamespace()
_generator = torch.Generator()
_libraries = []


def install():
    _setup_privateuseone_for_python_backend(NAME, sys.modules[__name__])
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    own = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in {*GENERAL, *(each[6:] for each in own if each.startswith("aten::"))}:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        changes_only_shape = op.is_view or packet == "set_"
        kernel = partial(op.redispatch, ON_CPU) if changes_only_shape else partial(_compute, op)
        library.impl(name, kernel, "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
    Tensor.pin_memory, Tensor.record_stream = _pinned, _record_stream
    torch.empty = partial(_empty, torch.empty)
    torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its general kernels.
    _libraries.extend(stand_in_kernels.install(NAME, card))
    reset()


def reset(capability=(8, 6)):
    """Become an empty card, which no thread has used yet. Older tensors no longer count."""
    card.memory, card.capability, card.fraction = 2**33, capability, 1.0
    card.blocks, card.allocated, card.peak = set(), 0, 0
    card.attention_kernels, card.pinned_copies, card.chosen_by = set(), 0, None
    refusals.clear()
    hand_over()


def hand_over():
    """Let the next thread that computes have the device."""
    card.thread = None


class _Block:
    """An allocation, with the last operations of each stream on it."""

    def __init__(self, host):
        self.host, self.size, self.uses, self.writes = host, host.nbytes(), {}, {}
        self.owner, self.recorded = Stream.current, set()
        if card.allocated + self.size > card.fraction * card.memory:
            raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {self.size} B.")
        card.blocks.add(self)
        card.allocated += self.size
        card.peak = max(card.peak, card.allocated)

    def free(self):
        if self in card.blocks:
            card.blocks.remove(self)
            card.allocated -= self.size
        others = {each: last for each, last in self.uses.items() if each not in self.recorded}
        if not self.owner.is_after(others):
            refusals.append("memory was freed while another stream may use it: no record_stream")


def _block(tensor):
    return tensor.untyped_storage().block


def _on_device(host, tensor=None):
    """Return a tensor of the device over the host tensor's memory."""
    block, own = _Block(host.untyped_storage()), torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(block.host.data_ptr(), own, block.size)
    storage.block = block
    weakref.finalize(storage, block.free)
    Stream.current.use(block, "a new tensor", writes=True)
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, tensor, storage, *layout)


def _on_host(tensor):
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(_block(tensor).host, *layout)


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(change, each) for each in value)
    return change(value)


def _operand(op, parameter, given, value):
    """Return the value for the CPU's kernel. `given` leads from it back to the device's tensor."""
    if not isinstance(value, Tensor):
        return CPU if isinstance(value, torch.device) else value
    writes = bool(parameter.alias_info and parameter.alias_info.is_write)
    if value.device.type == NAME:
        Stream.current.use(_block(value), op, writes=writes)
        host = _on_host(value)
        given[id(host)] = value, host
        return host
    name = op.overloadpacket.__name__
    is_index = name in TAKE_HOST_INDICES and parameter.name == "indices"
    if not (name in COPIES or is_index or (value.ndim == 0 and not writes)):
        refuse(f"{op} has operands on two devices: its {parameter.name} is on {value.device}")
    return value


def _compute(op, *arguments, **options):
    """Run the CPU's kernel on the same memory."""
    _require_one_thread(op)
    name, given = op.overloadpacket.__name__, {}
    parameters = {each.name: each for each in op._schema.arguments}

    def result(value):
        if not isinstance(value, Tensor):
            return value
        return given[id(value)][0] if id(value) in given else _on_device(value)

    named = dict(zip(parameters, arguments, strict=False)) | options
    hosts = {
        key: _mapped(partial(_operand, op, parameters[key], given), value)
        for key, value in named.items()
    }
    if name in COPIES:
        card.pinned_copies += bool(named.get("non_blocking")) and _is_pinned(named)
        if (named.get("device") or named["self"].device) == CPU:
            return _copy_to_host(hosts)
    keywords = {key: hosts.pop(key) for key in options}
    results = _on_cpu(op, *hosts.values(), **keywords)
    for tensor, host in given.values():
        if tensor.shape != host.shape:  # The kernel has resized its output.
            _on_device(host, tensor)
    if name == "_local_scalar_dense":
        Stream.current.synchronize()
    return _mapped(result, results)


def _is_pinned(named):
    return hasattr(named.get("src", named["self"]).untyped_storage(), "pinned")


def _copy_to_host(hosts):
    source = hosts.get("src", hosts["self"])
    target = hosts["self"] if "src" in hosts else torch.empty_like(source, dtype=hosts.get("dtype"))
    if hosts.get("non_blocking"):
        Stream.current.copy_to_host_later(source, target)
        return target
    Stream.current.synchronize()
    return target.copy_(source)


def _on_cpu(op, *arguments, **options):
    """Call the kernel. The device has a random generator of its own."""
    if op is aten.histc.default:  # Only CUDA's takes integers.
        return op(arguments[0].float(), *arguments[1:]).to(arguments[0].dtype)
    if torch.Tag.nondeterministic_seeded not in op.tags:
        # Where torch has turned a wrapped number back into a plain one, another overload fits.
        return (op.overloadpacket if op._overloadname == "Tensor" else op)(*arguments, **options)
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        return op(*arguments, **options)
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _require_one_thread(op):
    """Autograd's thread only works for one that waits in `backward`, having used the device."""
    if torch._C._current_graph_task_id() == -1:
        card.thread = card.thread or threading.current_thread()
        if (thread := threading.current_thread()) is not card.thread:
            refuse(f"{op} is called by a second thread: {thread.name}, after {card.thread.name}")


def _pinned(tensor):
    copy = tensor.clone()
    copy.untyped_storage().pinned = True
    return copy


def _empty(own, *shape, pin_memory=False, **options):
    tensor = own(*shape, **options)
    if pin_memory:
        tensor.untyped_storage().pinned = True
    return tensor


def _record_stream(tensor, stream):
    _block(tensor).recorded.add(stream)


def is_available():
    return True


is_initialized = is_available


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def device(chosen):
    return nullcontext()


def set_device(device):
    card.chosen_by = threading.current_thread()


def current_stream(device=None):
    return Stream.current


def get_device_name(device=None):
    return "Stand-in"


def get_device_properties(device=None):
    return SimpleNamespace(total_memory=card.memory)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def memory_allocated(device=None):
    return card.allocated


memory_reserved = memory_allocated


def max_memory_allocated(device=None):
    return card.peak


def mem_get_info(device=None):
    return max(0, card.memory - card.allocated), card.memory


def get_per_process_memory_fraction(device=None):
    return card.fraction


def set_per_process_memory_fraction(fraction, device=None):
    card.fraction = fraction


def empty_cache():
    """It caches nothing."""


def manual_seed_all(seed):
    _generator.manual_seed(seed)


def get_rng_state(device=None):
    return _generator.get_state()


def set_rng_state(state, device=None):
    _generator.set_state(state)
