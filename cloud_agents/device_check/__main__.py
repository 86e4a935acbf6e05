"""Try the coordinator and agents on this machine's best device. Print a table, and write a file."""

import argparse
import json
import os
import platform
import sys
import tempfile
import textwrap
import traceback
from pathlib import Path
from typing import Any

from cloud_agents.errors import CloudAgentsError, ConfigError
from cloud_agents.system.files import atomic_write
from cloud_agents.system.libraries import quieten


def check(wanted: str, only: list[str] | None, path: Path) -> int:
    from cloud_agents.device_check.checks import CHECKS, ON_REQUEST, Finding
    from cloud_agents.device_check.trials import Trials
    from cloud_agents.engine import devices
    from cloud_agents.jobs import PROTOCOL

    known = CHECKS | ON_REQUEST
    if unknown := set(only or ()) - known.keys():
        raise CloudAgentsError(f"there is no check {min(unknown)}. Choose from {', '.join(known)}")
    device = devices.choose_device(wanted)
    _require_ours(path)
    report: dict[str, Any] = {
        "check_device": {"protocol": PROTOCOL},
        "system": platform.platform(),
        "python": platform.python_version(),
        "hardware": devices.hardware(device),
        "memory": devices.memory(device),
        "libraries": devices.libraries(device=device),
        "checks": {},
    }
    print(f"{report['hardware']}; {report['libraries']}\n")
    print("| check | result | measured |\n|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CLOUD_AGENTS_CACHE"] = str(Path(folder, "cache"))
        trials = Trials(Path(folder), device)
        for name in only or CHECKS:
            try:
                finding = known[name](trials)
            except Exception as error:  # One fault must not hide the other rows.
                finding = Finding("FAIL", _cause(error))
            print(f"| {name} | {finding.result} | {finding.text} |", flush=True)
            report["checks"][name] = finding._asdict()
            with atomic_write(path, fsync=False) as partial:  # Each time, as a driver may crash.
                partial.write_bytes(json.dumps(report, indent=2).encode())
    print(f"\nTo report a fault, attach {path}.", flush=True)
    return any(each["result"] == "FAIL" for each in report["checks"].values())


def _cause(error: Exception) -> str:
    """Return the error in a line, with its place and without the user's name."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = f"{type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}: {error}"
    return textwrap.shorten(text.replace(str(Path.home()), "~"), 500)


def _require_ours(path: Path) -> None:
    try:
        if path.exists() and not path.read_bytes().startswith(b'{\n  "check_device"'):
            raise ConfigError(f"{path} is not a report of check-device. Name another with --to.")
        if not os.access(path.parent, os.W_OK):
            raise ConfigError(f"cannot write in {path.parent}. Name another file with --to.")
    except OSError as error:
        raise ConfigError(f"--to: cannot use {path}: {error.strerror}") from None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="check-device", description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu, mps, cuda or cuda:N")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="rows of the table, by name")
    parser.add_argument("--to", type=Path, default="check-device.json", help="the file to write")
    arguments = parser.parse_args()
    quieten()
    try:
        status = check(arguments.device, arguments.only, arguments.to)
    except CloudAgentsError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        status = error.exit_status
    os._exit(status)  # An orderly exit would abort if a thread were still inside torch.
