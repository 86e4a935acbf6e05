"""The tensor seam: chunks that never change, in areas that are dropped whole."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from cloud_agents.errors import DiskError, MissingError, UnavailableError

CHUNK_BYTES = 2 * 2**20  # Part of the protocol: the manifest's hash is made of the chunks'.
GATEWAY_PATH = "_chunks"
# Waiting would not help with these.
LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)


class Blob(NamedTuple):
    """A blob is the bytes of one flat array, cut into chunks of which only the last is shorter.

    Weights and gradients are `recurring`: every step brings more of their size.
    """

    area: str
    name: str
    size: int
    chunk_bytes: int = CHUNK_BYTES
    dtype: str = "uint8"
    recurring: bool = False

    @property
    def chunks(self) -> int:
        return -(-self.size // self.chunk_bytes)

    def span(self, index: int) -> slice:
        return slice(index * self.chunk_bytes, min(self.size, (index + 1) * self.chunk_bytes))

    def length(self, index: int) -> int:
        return min(self.chunk_bytes, self.size - index * self.chunk_bytes)


class AreaStore(Protocol):
    """Any call may raise `UnavailableError`, and is safe to make again."""

    def create_area(self, area: str) -> None: ...

    def drop_area(self, area: str) -> None: ...

    def areas(self, prefix: str) -> list[str]: ...


class Chunks(AreaStore, Protocol):
    def put(self, blob: Blob, index: int, data: memoryview) -> None:
        """Store a chunk whole or not at all. A dropped area is a `MissingError`."""

    def get(self, blob: Blob, index: int, into: memoryview) -> None:
        """Fill the caller's buffer. A chunk of another size is a `BadResultError`."""


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    """Turn the system's errors in a store's folder into ours."""
    try:
        yield
    except FileNotFoundError as error:
        raise MissingError(f"the tensor store has no {error.filename}") from None
    except OSError as error:
        if error.errno in LASTING:
            raise DiskError(
                f"cannot keep tensors in {folder}: {error.strerror}. "
                "Fix that, then run the same command again."
            ) from None
        raise UnavailableError(f"cannot use {folder}: {error.strerror}") from None
