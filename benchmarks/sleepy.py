"""`sleepy.py HOW [FLAGS]` is `cloud-agents agent`, with other times for its jobs.

With a number, each job takes so many times longer. With `2s`, every job after the first only
waits for 2 seconds, and gives the first one's gradient again.
"""

import sys
import time

from cloud_agents.cli import main
from cloud_agents.engine.batch import counted_tokens
from cloud_agents.engine.replica import Replica


def slowed(compute, factor: float):
    def sleepy(*arguments, **options):
        began = time.monotonic()
        outcome = compute(*arguments, **options)
        time.sleep((factor - 1) * (time.monotonic() - began))
        return outcome

    return sleepy


def waiting(compute, seconds: float):
    first = []

    def wait(replica, rows, *arguments, **options):
        if first:
            time.sleep(seconds)
        else:
            first.append(compute(replica, rows, *arguments, **options))
        return first[0].replace(tokens=counted_tokens(rows))

    return wait


if __name__ == "__main__":
    how = waiting if sys.argv[1].endswith("s") else slowed
    Replica.compute = how(Replica.compute, float(sys.argv[1].removesuffix("s")))
    main(["agent", *sys.argv[2:]])
