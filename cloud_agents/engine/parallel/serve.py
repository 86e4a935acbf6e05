"""One process of a group, which ends with its agent."""

import os
import sys
import threading
from multiprocessing.connection import Connection

from cloud_agents.libraries import importing, quieten


def main() -> None:
    descriptor, rank, size, device, meeting = sys.argv[1:]
    threading.Thread(target=_end_with_the_agent, daemon=True).start()
    quieten()
    with importing():
        from cloud_agents.engine.parallel.rank_server import join

    server = join(Connection(int(descriptor)), int(rank), int(size), device, meeting)
    try:
        server.serve()
    except (EOFError, ConnectionError):
        os._exit(0)


def _end_with_the_agent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main()
