"""Unequal machines: joined agents whose decoder layers wait a fixed time for each token.

The summed speed is that of the waits alone. Each run's hash is compared with that of one agent
without waits. The parts with links need root and iproute2.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from statistics import mean

from harness import COMMAND, SLEEPY, Config, Run, llama, run_parts, scratch, step_seconds
from link import limited_hosts

from cloud_agents.checkpoints.journal import LEDGER, read_journal
from cloud_agents.pool.connection import Connection

STEPS, MEASURED = 14, 8


class Pool:
    """A run whose fastest machine alone would wait so many `seconds` in each step."""

    def __init__(self, config: Config, folder: Path, seconds: float, rate: str | None = None):
        self.config, self.folder = {"max_steps": STEPS} | config, Path(tempfile.mkdtemp(dir=folder))
        self._token_seconds = seconds / config.get("global_batch_size", 8) / config["max_length"]
        self._stack, self._near, self._far, place = ExitStack(), [], [], []
        if rate:
            near, far = self._stack.enter_context(limited_hosts(rate))
            self._near, self._far = near.prefix, far.prefix
        settings = {"agents": 0, "open_to_lan": bool(rate)}
        self.run = run = Run(self.config | settings, self.folder, self._near)
        port = run.wait_for(lambda: Connection.read(run.output)).url.rpartition(":")[2]
        if rate:
            place = ["--url", f"https://{near.address}:{port}"]
        invite = [*self._near, *COMMAND, "invite", "joined", *place, f"output_dir={run.output}"]
        self._token = subprocess.check_output(invite, text=True, stderr=subprocess.DEVNULL).strip()

    def add(self, *speeds: float, far: bool = False) -> None:
        """Add agents whose speeds are shares of the fastest's."""
        for speed in speeds:
            file = self.set_speed(number := len(self.run.agents), speed)
            command = [*(self._far if far else self._near), *SLEEPY, str(file)]
            self.run.add_agent("--join", self._token, "--name", f"m{number}", command=command)

    def set_speed(self, number: int, speed: float) -> Path:
        (new := self.folder / "new").write_text(str(self._token_seconds / speed))
        return new.replace(self.folder / f"wait-{number}")

    def finish(self) -> list[float]:
        """Return each step's seconds, from the second on."""
        self.hash = self.run.finish()["weights_sha256"]
        self._stack.close()
        return step_seconds(self.run.steps())

    def verdict(self) -> str:
        is_same = self.hash == calm_hash(json.dumps(self.config))
        ledger = list(read_journal(self.run.output / LEDGER))
        shares = "/".join(str(n) for _, n in sorted(ledger[-1]["shares"].items()))
        hashes = "same hash" if is_same else "ANOTHER HASH"
        return f"last shares {shares}, reported {ledger[-1]['speedup']}, {hashes}"

    def close(self) -> None:
        self.run.stop()
        self._stack.close()


@cache
def calm_hash(config: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        run = Run(json.loads(config) | {"agents": 0, "embedded_database": "sqlite"}, Path(folder))
        run.add_agent()
        return run.finish()["weights_sha256"]


def small(data: Path, micro_batches: int) -> Config:
    batch = {"max_length": 16, "global_batch_size": micro_batches, "batch_size": 1}
    return llama(data, layers=1, width=32, mlp=64) | batch


def scratchs_weights(data: Path) -> Config:
    return scratch(data) | {"max_length": 8, "global_batch_size": 16, "batch_size": 1}


def measure(config: Config, folder: Path, seconds: float, speeds: Sequence[float]) -> None:
    with closing(Pool(config, folder, seconds)) as pool:
        pool.add(*(speed / max(speeds) for speed in speeds))
        gain = seconds / mean(pool.finish()[-MEASURED:])
    of_sum = gain * max(speeds) / sum(speeds)
    name = ":".join(f"{speed:.2g}" for speed in speeds)
    print(f"{name}, {seconds} s: {gain:.2f} times, {of_sum:.1%} of the sum; {pool.verdict()}")


def default(data: Path, folder: Path) -> None:
    for speeds in ([1, 3], [1, 2, 6]):
        measure(llama(data, layers=1, width=32, mlp=64) | {"max_length": 512}, folder, 3, speeds)


def thirty_two(data: Path, folder: Path) -> None:
    for speeds in ([1, 3], [1, 2, 6]):
        measure(small(data, 32), folder, 3, speeds)


def equal(data: Path, folder: Path) -> None:
    measure(small(data, 32), folder, 6, [1, 1, 1])


def eight(data: Path, folder: Path) -> None:
    measure(small(data, 64), folder, 12, range(1, 9))


def joiners(data: Path, folder: Path) -> None:
    """The joiner comes after step 6, and the steps before it are what the rest is compared with."""
    cases = {"30 times slower": (small(data, 32), 1 / 30, None)}
    cases["equal, at 5 Mbit/s"] = scratchs_weights(data), 1, "5mbit"
    for name, (config, speed, rate) in cases.items():
        with closing(Pool(config | {"max_steps": 30}, folder, 3, rate)) as pool:
            pool.add(1)
            pool.run.wait_for_step(6)
            pool.add(speed, far=True)
            pool.run.wait_for(lambda: pool.run.log.read_text().count(" joined (") == 2, every=0.1)
            joined, seconds = len(pool.run.steps()), pool.finish()
        alone, after = mean(seconds[1:5]), seconds[joined - 1 :]
        lost = (sum(after) - len(after) * alone) / alone
        print(f"{name}: {alone / mean(after):.3f} times over {len(after)} steps, ", end="")
        print(f"{lost:.2f} of a step lost in all; {pool.verdict()}")
        print(*(line for line in pool.run.log.read_text().splitlines() if " idles " in line))


def thin_link(data: Path, folder: Path) -> None:
    """The gain is against the same machine alone, without compression or overlap."""
    with closing(Pool(scratchs_weights(data) | {"max_steps": 5}, folder, 7.6)) as pool:
        pool.add(1)
        print(f"alone: {(alone := mean(pool.finish()[1:])):.2f} s a step")
    for changes in ({}, {"compression": "int8"}, {"overlap": True}):
        with closing(Pool(scratchs_weights(data) | changes, folder, 7.6, "100mbit")) as pool:
            pool.add(1)
            pool.add(1, far=True)
            seconds = mean(pool.finish()[-MEASURED - 1 : -1])  # The last has nothing to overlap.
        print(f"{changes}: {alone / seconds:.2f} times; {pool.verdict()}")


def recovery(data: Path, folder: Path) -> None:
    """Of 1:2:6, the fastest changes in the middle of step 7."""
    for name, speed in {"4 times slower": 1 / 4, "killed": 0}.items():
        with closing(Pool(small(data, 32), folder, 3)) as pool:
            pool.add(1, 1 / 3, 1 / 6)
            pool.run.wait_for(lambda: len(pool.run.steps()) >= 6, every=0.05)
            time.sleep(1)
            pool.set_speed(0, speed) if speed else pool.run.agents[0].kill()
            seconds = pool.finish()[5:]
        steps = ", ".join(f"{each:.1f} s ({3 / (speed + 1 / 2) / each:.0%})" for each in seconds)
        print(f"{name}: from that step on, of the new sum: {steps}; {pool.verdict()}")


if __name__ == "__main__":
    run_parts(__doc__, default, thirty_two, equal, eight, joiners, thin_link, recovery)
