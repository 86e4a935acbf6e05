"""Coordinators of one folder must mean the same run, also before a checkpoint says which."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cloud_agents.checkpoints.folder import write_state
from cloud_agents.checkpoints.state import RunFingerprint
from cloud_agents.system.files import TERMS

GOING = Path(TERMS, "going.json")


@contextmanager
def agreeing(root: Path, fingerprint: RunFingerprint) -> Iterator[None]:
    """Say which run this is for the length of the block, or refuse if another has said so first.

    The first holds a lock, so its word counts only while it lives.
    """
    with ExitStack() as stack:
        with FileLock(root / TERMS / "starting.lock"):
            try:
                stack.enter_context(FileLock(root / GOING.with_suffix(".lock"), timeout=0))
            except Timeout:
                theirs = RunFingerprint.model_validate_json((root / GOING).read_bytes())
                fingerprint.require_continues(theirs, root)
            else:
                write_state(root, GOING, fingerprint.model_dump_json().encode())
        yield
