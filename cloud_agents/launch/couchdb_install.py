"""Finding a CouchDB on this machine, or installing conda-forge's into the user's cache."""

import asyncio
import logging
import platform
import shutil
import sys
from pathlib import Path

from filelock import FileLock

from cloud_agents import machine
from cloud_agents.errors import StoreError

log = logging.getLogger(__name__)


def couchdb_home() -> Path:
    """The folder that holds CouchDB's `bin/couchdb` and `etc/default.ini`."""
    if found := shutil.which("couchdb"):
        prefix = Path(found).resolve().parent.parent
        for home in (prefix, prefix / "lib/couchdb"):
            if (home / "etc/default.ini").is_file():
                return home
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise StoreError("none is on PATH, and conda-forge builds it only for Linux on x86-64")
    prefix = machine.cache_folder() / "couchdb"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")):
            if not (prefix / "installed").exists():
                asyncio.run(_install(prefix))
                (prefix / "installed").touch()
    except Exception as error:  # py-rattler's errors have no common root.
        cause = str(error).partition("\n")[0]
        raise StoreError(f"installing it from conda-forge failed: {cause}") from None
    return prefix / "lib/couchdb"


async def _install(prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], ["couchdb"], virtual_packages=VirtualPackage.detect())
    version = next(record.version for record in records if record.name.normalized == "couchdb")
    size = sum(record.size or 0 for record in records) / 1e6
    log.info("Downloading CouchDB %s (%.0f MB) from conda-forge to %s.", version, size, prefix)
    await install(records, prefix, show_progress=False)
