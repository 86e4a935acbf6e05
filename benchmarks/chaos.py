"""A run through 50 kills and hang-ups, and some freezes, of each of its kinds of process."""

import random
import signal
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import AGENT, COUCHDB, Run, run_parts, shakespeare

from tests.support.processes import alive

KILLS = {"agent": 16, "gateway": 8, "CouchDB": 8, "coordinator": 5}
HANG_UPS = {"agent": 5, "gateway": 3, "CouchDB": 2, "coordinator": 3}
FREEZES = {"agent": 4, "gateway": 2, "CouchDB": 2, "coordinator": 2}
SIGNALS = {"kill": signal.SIGKILL, "hang up": signal.SIGHUP}
LEASE = 3
STEPS = 1000


def chaos(data: Path, folder: Path) -> None:
    config = shakespeare(data) | {"max_steps": STEPS, "save_steps": 5, "lease_seconds": LEASE}
    config["architecture"] |= {"resid_pdrop": 0.1}
    calm = Run(config, folder / "calm")
    expected = calm.finish()["weights_sha256"]

    chance, fired, slowest_exit = random.Random(0), Counter(), 0.0
    plan = [("kill", name) for name in Counter(KILLS).elements()]
    plan += [("freeze", name) for name in Counter(FREEZES).elements()]
    plan += [("hang up", name) for name in Counter(HANG_UPS).elements()]
    chance.shuffle(plan)
    run = Run(config, folder / "chaos")
    for fault, name in plan:
        # Each fault strikes a run that has shown that it got over the last.
        run.wait_for_new_step()
        time.sleep(chance.uniform(0, 0.5))
        victim = choose(run, name, chance)
        if fault == "freeze":
            victim.suspend()
            time.sleep(chance.uniform(0.5, 2) * LEASE)
            victim.resume()
        elif name == "coordinator":
            family, killed = run.processes(""), time.monotonic()
            victim.send_signal(SIGNALS[fault])
            run.process.wait()
            while any(map(alive, family)):
                time.sleep(0.05)
            slowest_exit = max(slowest_exit, time.monotonic() - killed)
            run = Run(config, folder / "chaos")
        else:
            victim.send_signal(SIGNALS[fault])
        fired[f"{fault} {name}"] += 1
    print(f"{dict(fired)}, all by step {len(run.steps())} of {STEPS}")
    print(f"an ended coordinator's processes were gone within {slowest_exit:.1f} s")

    found = run.finish()["weights_sha256"]
    losses = [[(line["step"], line["loss"]) for line in each.steps()] for each in (calm, run)]
    print(f"calm:  {expected}\nchaos: {found}")
    if found != expected or losses[0] != losses[1]:
        raise SystemExit("the runs differ")
    print("metrics.jsonl has each step once, with the calm run's loss")


def choose(run: Run, name: str, chance: random.Random) -> psutil.Process:
    if name == "coordinator":
        return psutil.Process(run.process.pid)
    if name == "gateway":
        return run.gateway()
    prefix = AGENT if name == "agent" else COUCHDB
    return chance.choice(run.wait_for(lambda: run.processes(prefix)))


if __name__ == "__main__":
    run_parts(__doc__, chaos)
