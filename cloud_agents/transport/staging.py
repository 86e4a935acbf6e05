"""Copies between the host and a device. On CUDA they use pinned memory and their own stream."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Return the values on the device, without waiting for the work that it has queued."""
    tensor = torch.from_numpy(values)
    if device.type != "cuda":
        return tensor.to(device)
    compute, copies = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copies):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    compute.wait_stream(copies)
    moved.record_stream(compute)
    return moved


def to_host(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors in the host's memory. While the caller uses one, the next is on its way."""
    arriving: list[tuple[Tensor, torch.cuda.Event]] = []
    for tensor in tensors:
        if not tensor.is_cuda:
            yield tensor.cpu()
            continue
        copies = _copy_stream(tensor.device)
        copies.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(copies):  # torch pins the target of a copy that does not block.
            arriving.append((tensor.to("cpu", non_blocking=True), copies.record_event()))
        tensor.record_stream(copies)
        if len(arriving) > 1:
            yield _arrived(*arriving.pop(0))
    yield from (_arrived(*each) for each in arriving)


def _arrived(tensor: Tensor, copied: torch.cuda.Event) -> Tensor:
    copied.synchronize()
    return tensor


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
