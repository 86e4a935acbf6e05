"""`sleepy.py FILE [FLAGS]` is `cloud-agents agent` on a simulated device.

Its decoder layers together wait for each token as many seconds as the file says at that moment.
"""

import sys
import time
from pathlib import Path

from cloud_agents.cli import main
from cloud_agents.engine.architecture import blocks_of
from cloud_agents.engine.replica import Replica


def wait_in_layers(file: Path) -> None:
    build = Replica.__init__

    def with_waits(replica, network, *arguments, **options):
        build(replica, network, *arguments, **options)
        layers, overslept = blocks_of(network.model), 0.0

        def wait(_, inputs):
            """A sleep lasts a little longer than it is asked to, so the next one is shorter."""
            nonlocal overslept
            began, tokens = time.monotonic(), inputs[0].shape[:2].numel()
            end = began + tokens * float(file.read_text()) / len(layers) - overslept
            time.sleep(max(0.0, end - time.monotonic()))
            overslept = min(0.001, time.monotonic() - end)

        for layer in layers:
            layer.register_forward_pre_hook(wait)

    Replica.__init__ = with_waits


if __name__ == "__main__":
    wait_in_layers(Path(sys.argv[1]))
    main(["agent", *sys.argv[2:]])
