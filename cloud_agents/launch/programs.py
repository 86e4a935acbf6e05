"""Finding CouchDB on this machine, and installing programs from conda-forge into the cache."""

import asyncio
import logging
import platform
import shutil
import sys
from pathlib import Path

from cloud_agents.errors import StoreError
from cloud_agents.system import machine
from cloud_agents.system.locks import waiting_for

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
    return installed("couchdb", machine.cache_folder()) / "lib/couchdb"


def installed(package: str, cache: Path) -> Path:
    """Return the package's own prefix in the cache. It is downloaded the first time."""
    prefix = cache / package
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with waiting_for(prefix.with_suffix(".lock"), f"installs {package}"):
            if not (prefix / "installed").exists():
                asyncio.run(_install(package, prefix))
                (prefix / "installed").touch()
    except Exception as error:  # py-rattler's errors have no common root.
        cause = str(error).partition("\n")[0]
        raise StoreError(f"installing {package} from conda-forge failed: {cause}") from None
    return prefix


async def _install(package: str, prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], [package], virtual_packages=VirtualPackage.detect())
    version = next(record.version for record in records if record.name.normalized == package)
    size = sum(record.size or 0 for record in records) / 1e6
    log.info("Downloading %s %s (%.0f MB) from conda-forge to %s.", package, version, size, prefix)
    await install(records, prefix, show_progress=False)
