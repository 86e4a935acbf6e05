"""Which processes still run. The benchmarks use this too, so it imports no torch."""

from contextlib import suppress

import psutil


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def alive_and_named(processes, prefix):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if alive(process) and process.name().startswith(prefix):
                found.append(process)
    return found
