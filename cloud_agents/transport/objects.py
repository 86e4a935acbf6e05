"""Stores of named objects, in which each chunk is a safetensors file: attachments and folders."""

import json
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from cloud_agents.errors import BadResultError, ConflictError
from cloud_agents.pool.couch import CouchDocuments
from cloud_agents.pool.responses import BYTES
from cloud_agents.system.files import atomic_write
from cloud_agents.transport.chunks import AreaStore, Blob, disk_errors

HEADER_BYTES = 4096


class Objects(AreaStore, Protocol):
    def put(self, area: str, name: str, data: bytes) -> None:
        """Store an object whole or not at all. A dropped area is a `MissingError`."""

    def get(self, area: str, name: str, limit: int) -> bytes:
        """Return an object. One of more than `limit` bytes is a `BadResultError`."""


class ObjectChunks:
    """Keeps chunks in any store of objects."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.create_area = objects.create_area
        self.drop_area = objects.drop_area
        self.areas = objects.areas

    def put(self, blob: Blob, index: int, data: memoryview) -> None:
        content = safetensors.numpy.save({"values": np.frombuffer(data, blob.dtype)})
        self._objects.put(blob.area, f"{blob.name}-{index}", content)

    def get(self, blob: Blob, index: int, into: memoryview) -> None:
        name = f"{blob.name}-{index}"
        content = self._objects.get(blob.area, name, len(into) + HEADER_BYTES)
        try:
            values = safetensors.numpy.load(content)["values"]
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise BadResultError(f"the chunk {name} is not readable") from None
        if (values.dtype.name, values.ndim, values.nbytes) != (blob.dtype, 1, len(into)):
            raise BadResultError(f"the chunk {name} has the wrong shape")
        into[:] = values.data.cast("B")


class Attachments:
    """Keeps objects in CouchDB. An area is a database, since only a drop gives space back soon."""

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
        stub = {"follows": True, "content_type": BYTES, "length": len(data)}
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
        kind = f'multipart/related; boundary="{boundary}"'
        with suppress(ConflictError):  # An earlier try arrived, and its reply did not.
            self._documents.server.json("PUT", area, name, has="ok", content=body, kind=kind)

    def get(self, area: str, name: str, limit: int) -> bytes:
        server = self._documents.server
        return server.request("GET", area, name, "chunk", limit=limit, kind=BYTES).body


class Folder:
    """This is a folder that several machines may share. An area is a folder in it."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def create_area(self, area: str) -> None:
        with disk_errors(self._root):
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._root / area).mkdir(exist_ok=True)

    def drop_area(self, area: str) -> None:
        shutil.rmtree(self._root / area, ignore_errors=True)

    def areas(self, prefix: str) -> list[str]:
        return sorted(path.name for path in self._root.glob(f"{prefix}*"))

    def put(self, area: str, name: str, data: bytes) -> None:
        with disk_errors(self._root), atomic_write(self._root / area / name, fsync=False) as path:
            path.write_bytes(data)

    def get(self, area: str, name: str, limit: int) -> bytes:
        path = self._root / area / name
        with disk_errors(self._root):
            if path.stat().st_size > limit:
                raise BadResultError(f"the chunk {name} is larger than {limit} bytes")
            return path.read_bytes()
