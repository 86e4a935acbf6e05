"""Try the coordinator and agents on this machine's best device, and print a table."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from cloud_agents.errors import CloudAgentsError
from cloud_agents.system.libraries import quieten


def check(wanted: str, only: list[str] | None) -> int:
    from cloud_agents.device_check.checks import CHECKS, Finding
    from cloud_agents.device_check.trials import Trials
    from cloud_agents.engine import devices

    if unknown := set(only or ()) - CHECKS.keys():
        raise CloudAgentsError(f"there is no check {min(unknown)}. Choose from {', '.join(CHECKS)}")
    device = devices.choose_device(wanted)
    print(f"{devices.hardware(device)}; {devices.libraries(device=device)}\n")
    print("| check | result | measured |\n|---|---|---|", flush=True)
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CLOUD_AGENTS_CACHE"] = str(Path(folder, "cache"))
        trials = Trials(Path(folder), device)
        for name in only or CHECKS:
            try:
                finding = CHECKS[name](trials)
            except Exception as error:  # One fault must not hide the other rows.
                finding = Finding("FAIL", " ".join(f"{type(error).__name__}: {error}".split()))
            failed |= finding.result == "FAIL"
            print(f"| {name} | {finding.result} | {finding.text} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="check-device", description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu, mps, cuda or cuda:N")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="rows of the table, by name")
    arguments = parser.parse_args()
    quieten()
    try:
        status = check(arguments.device, arguments.only)
    except CloudAgentsError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        status = error.exit_status
    os._exit(status)  # An orderly exit would abort if a thread were still inside torch.
