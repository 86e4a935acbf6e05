"""Which run a folder holds. A moved folder is the same run, and a copy is a run of its own."""

import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from cloud_agents.checkpoints.folder import write_state
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Name
from cloud_agents.pool.connection import FILE, Connection
from cloud_agents.system.files import (
    IDENTITY,
    TERMS,
    VersionedRecord,
    atomic_write,
    partial_in,
    read_versioned,
)
from cloud_agents.system.ownership import OwnFiles

FORMAT = 1
HOME = Path(TERMS, "home")  # It holds the path at which the folder was last used.

log = logging.getLogger(__name__)


class Identity(VersionedRecord):
    """This is what is settled once, when a folder gets its run."""

    format: int = FORMAT
    run_id: Name
    agent_threads: int


def read_identity(root: Path) -> Identity | None:
    if any(path.is_file() for path in (root, *root.parents)):  # `establish` explains that.
        return None
    return read_versioned(Identity, root / IDENTITY, "is not a run's. Choose another output_dir.")


def establish(root: Path, new: Identity) -> Identity:
    """Return the folder's identity.

    Of two coordinators that find none, the same one wins for both.
    """
    if found := claim_identity(root):
        return found
    try:
        OwnFiles(root).claim(root / TERMS)
        (root / TERMS).mkdir(parents=True, exist_ok=True)
        partial = partial_in(root / TERMS)
        with atomic_write(root / IDENTITY, partial, fsync=True, rename=_rename_unless_present):
            partial.write_text(new.model_dump_json(), "utf-8")
    except OSError as error:
        raise _cannot_write(root, error) from None
    return claim_identity(root) or new


def claim_identity(root: Path) -> Identity | None:
    """Return the identity of a folder that is about to be used. A copy first gets its own."""
    if (identity := read_identity(root)) is None:
        return None
    try:
        home, here = _home_of(root), root.resolve()
        if home and home != here and _is_copy(root, home, identity):
            log.info("%s is a copy of %s, and is now a run of its own.", root, home)
            if OwnFiles(root).has(root / FILE.parent):  # It has the original's address and login.
                (root / FILE).unlink(missing_ok=True)
            identity = identity.model_copy(update={"run_id": secrets.token_hex(4)})
            write_state(root, IDENTITY, identity.model_dump_json().encode())
        if home != here or not (root / HOME).exists():
            write_state(root, HOME, os.fsencode(here))
    except OSError as error:
        raise _cannot_write(root, error) from None
    return identity


def _rename_unless_present(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError:  # The other won, or this file system has no links.
        if not path.exists():
            partial.replace(path)


def _home_of(root: Path) -> Path | None:
    """Return where the folder was last used. Version 0.1.0 noted that only in its connection."""
    with suppress(FileNotFoundError):
        return Path(os.fsdecode((root / HOME).read_bytes()))
    connection = Connection.read(root)
    if connection and connection.tensors and connection.has_own_store:
        return Path(connection.tensors).parents[1]
    return None


def _is_copy(root: Path, home: Path, identity: Identity) -> bool:
    """Say whether the run is still at `home` too. Two paths to one folder show the same files."""
    try:
        if Identity.model_validate_json((home / IDENTITY).read_bytes()) != identity:
            return False
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return False
    except PermissionError:  # We have just read our own, so that is another folder.
        return True
    probe = Path(TERMS, f"probe-{secrets.token_hex(4)}")
    (root / TERMS).mkdir(exist_ok=True)
    (root / probe).touch()
    is_same_folder = (home / probe).exists()
    (root / probe).unlink()
    return not is_same_folder


def _cannot_write(root: Path, error: OSError) -> ConfigError:
    return ConfigError(
        f"output_dir: cannot write in {root} ({error.strerror}). Fix that, or choose another."
    )
