"""Writing a large file so that a kill or a full disk leaves no part of it, and keeps the last."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield where to write. On Linux that file has no name until it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        try:
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
            unnamed = Path(f"/proc/self/fd/{descriptor}")
        except (AttributeError, OSError):  # This system or this disk has no such files.
            descriptor, unnamed = os.open(partial, os.O_CREAT | os.O_RDWR, 0o666), None
        with os.fdopen(descriptor, "rb"):
            yield unnamed or partial
            os.fsync(descriptor)
            if unnamed:  # Only with a folder's descriptor does Python follow the link.
                os.link(unnamed, partial.absolute(), src_dir_fd=descriptor, follow_symlinks=True)
        partial.replace(path)
