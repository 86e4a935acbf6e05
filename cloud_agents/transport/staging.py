"""Copies between the host and a device. A discrete GPU's use pinned memory and their own stream."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_discrete(device: torch.device) -> bool:
    """Say whether the device has memory and streams of its own, and a module like `torch.cuda`."""
    return device.type not in ("cpu", "mps", "meta")


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Return the values on the device, without waiting for the work that it has queued."""
    tensor = torch.from_numpy(values)
    if not is_discrete(device):
        return tensor.to(device)
    backend, copies = torch.get_device_module(device), _copy_stream(device)
    compute = backend.current_stream(device)
    with backend.stream(copies):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    compute.wait_stream(copies)
    moved.record_stream(compute)
    return moved


class Upload:
    """An upload begins when the device has done the work that is queued, and overlaps later work.

    So it can take memory that this work has just given up.
    """

    def __init__(self, pinned: Tensor, device: torch.device) -> None:
        self._done = None
        if not is_discrete(device):
            self._tensor = pinned.to(device)
            return
        backend, copies = torch.get_device_module(device), _copy_stream(device)
        self._tensor = torch.empty(pinned.shape, dtype=pinned.dtype, device=device)
        copies.wait_stream(backend.current_stream(device))
        with backend.stream(copies):
            self._tensor.copy_(pinned, non_blocking=True)
            self._done = copies.record_event()

    def wait(self) -> Tensor:
        """Return the copy. The host waits for it, and so never runs far ahead of the device."""
        if self._done:
            self._done.synchronize()
        return self._tensor

    def __del__(self) -> None:
        if self._done:  # Its memory must not be given out again while the copy still writes there.
            self._done.synchronize()


def to_host(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors in the host's memory. While the caller uses one, the next is on its way."""
    arriving: list[tuple[Tensor, torch.Event]] = []
    for tensor in tensors:
        if not is_discrete(tensor.device):
            yield tensor.cpu()
            continue
        backend, copies = torch.get_device_module(tensor.device), _copy_stream(tensor.device)
        copies.wait_stream(backend.current_stream(tensor.device))
        with backend.stream(copies):  # torch pins the target of a copy that does not block.
            arriving.append((tensor.to("cpu", non_blocking=True), copies.record_event()))
        tensor.record_stream(copies)
        if len(arriving) > 1:
            yield _arrived(*arriving.pop(0))
    yield from (_arrived(*each) for each in arriving)


def _arrived(tensor: Tensor, copied: torch.Event) -> Tensor:
    copied.synchronize()
    return tensor


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)
