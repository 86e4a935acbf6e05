"""`sleepy.py FACTOR [FLAGS]` is `cloud-agents agent`, made slower by sleeping after each job."""

import sys
import time

from cloud_agents.cli import main
from cloud_agents.engine.replica import Replica


def slowed(compute, factor: float):
    def sleepy(*arguments, **options):
        began = time.monotonic()
        outcome = compute(*arguments, **options)
        time.sleep((factor - 1) * (time.monotonic() - began))
        return outcome

    return sleepy


if __name__ == "__main__":
    Replica.compute = slowed(Replica.compute, float(sys.argv[1]))
    main(["agent", *sys.argv[2:]])
