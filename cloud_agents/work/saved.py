"""Outputs on disk, each in a file that is named by the hash of its request."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from cloud_agents.errors import BadResultError
from cloud_agents.jobs import Outcome
from cloud_agents.system.files import atomic_write, partial_in
from cloud_agents.work.kinds import KINDS
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import Leaf, pack, unpack


class SavedOutputs:
    """These are one model's outputs. A file is its outcome as a line of JSON, and then its rows.

    With a `scratch` folder, files come by a rename from there, and outlast a crash.
    """

    def __init__(self, folder: Path, scratch: Path | None = None) -> None:
        self.folder, self._scratch = folder, scratch

    def get(self, request: Request) -> Output | None:
        """Return the request's output, unless its file is missing or damaged."""
        with suppress(FileNotFoundError, ValueError, BadResultError):
            line, packed = self._path(request).read_bytes().split(b"\n", 1)
            has_rows = KINDS[request.job_type].lengths is not None
            rows = unpack(np.frombuffer(packed, np.uint8))[0].rows if has_rows else ()
            return Output(Outcome.model_validate_json(line), rows)
        return None

    def put(self, request: Request, output: Output) -> None:
        rows = pack([Leaf(output.rows)]).tobytes() if output.rows else b""
        partial = partial_in(self._scratch or self.folder)
        with atomic_write(self._path(request), partial, fsync=self._scratch is not None):
            partial.write_bytes(output.outcome.model_dump_json().encode() + b"\n" + rows)

    def _path(self, request: Request) -> Path:
        how = repr((request.job_type, request.batch_size, request.sampling, request.top)).encode()
        return self.folder / hashlib.sha256(how + pack(request.leaves).tobytes()).hexdigest()
