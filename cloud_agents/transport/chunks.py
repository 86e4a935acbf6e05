"""The tensor seam: chunks that never change, in areas that are dropped whole."""

import errno
import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from cloud_agents.errors import (
    BadResultError,
    ConflictError,
    DiskError,
    MissingError,
    UnavailableError,
)
from cloud_agents.pool.couch import CouchDocuments

# Waiting would not help with these.
LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


class Chunks(Protocol):
    """Any call may raise `UnavailableError`, and is safe to make again."""

    def create_area(self, area: str) -> None: ...

    def drop_area(self, area: str) -> None: ...

    def areas(self, prefix: str) -> list[str]: ...

    def put(self, area: str, name: str, data: bytes) -> None:
        """Store a chunk whole or not at all. A dropped area is a `MissingError`."""

    def get(self, area: str, name: str, limit: int) -> bytes:
        """A chunk of more than `limit` bytes is a `BadResultError`, and is not read."""


class AttachmentChunks:
    """An area is a database, because dropping one is the only quick way to get space back."""

    def __init__(self, documents: CouchDocuments) -> None:
        self._documents = documents

    def create_area(self, area: str) -> None:
        self._documents.create_database(area, "tensors")

    def drop_area(self, area: str) -> None:
        self._documents.drop_database(area)

    def areas(self, prefix: str) -> list[str]:
        return self._documents.databases(prefix)

    def put(self, area: str, name: str, data: bytes) -> None:
        # After a plain upload CouchDB holds its buffers for ten minutes, which adds up to
        # gigabytes. After a multipart one it does not.
        boundary = secrets.token_hex(16)
        stub = {"follows": True, "content_type": "application/octet-stream", "length": len(data)}
        document = json.dumps({"_attachments": {"chunk": stub}})
        head = [
            f"--{boundary}",
            "Content-Type: application/json",
            "",
            document,
            f"--{boundary}",
            "",
        ]
        body = b"\r\n".join([*map(str.encode, head), data, f"--{boundary}--".encode()])
        headers = {"Content-Type": f'multipart/related; boundary="{boundary}"'}
        with suppress(ConflictError):  # An earlier try arrived, and its reply did not.
            self._documents.server.request("PUT", area, name, content=body, headers=headers)

    def get(self, area: str, name: str, limit: int) -> bytes:
        return self._documents.server.request("GET", area, name, "chunk", limit=limit)


class FolderChunks:
    def __init__(self, root: Path) -> None:
        self._root = root

    def create_area(self, area: str) -> None:
        with self._translated():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._root / area).mkdir(exist_ok=True)

    def drop_area(self, area: str) -> None:
        shutil.rmtree(self._root / area, ignore_errors=True)

    def areas(self, prefix: str) -> list[str]:
        return sorted(path.name for path in self._root.glob(f"{prefix}*"))

    def put(self, area: str, name: str, data: bytes) -> None:
        partial = self._root / area / f".{secrets.token_hex(8)}"
        with self._translated():
            try:
                partial.write_bytes(data)
                partial.replace(self._root / area / name)
            except OSError:
                partial.unlink(missing_ok=True)
                raise

    def get(self, area: str, name: str, limit: int) -> bytes:
        path = self._root / area / name
        with self._translated():
            if path.stat().st_size > limit:
                raise BadResultError(f"the chunk {name} is larger than {limit} bytes")
            return path.read_bytes()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise MissingError(f"the tensor store has no {error.filename}") from None
        except OSError as error:
            if error.errno in LASTING:
                raise DiskError(
                    f"cannot keep tensors in {self._root}: {error.strerror}. "
                    "Mend that, then run the same command again."
                ) from None
            raise UnavailableError(f"cannot use {self._root}: {error.strerror}") from None
