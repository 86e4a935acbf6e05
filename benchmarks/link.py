"""Hosts in network namespaces, each behind its own link of 20 Mbit/s and a 50 ms round trip.

It needs root, iproute2, vde-switch and vde-wirefilter. Nothing leads out of the namespaces.
"""

import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

RATE, ONE_WAY_MS = "20mbit", 25


class Host(NamedTuple):
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        return ["ip", "netns", "exec", self.namespace]

    def run(self, *commands: str) -> None:
        for command in commands:
            subprocess.run([*self.prefix, *command.split()], check=True)


@contextmanager
def slow_hosts(count: int) -> Iterator[tuple[Host, list[Host]]]:
    """The host in the middle, and those at the far ends. Each reaches the others through eth0."""
    if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
        raise SystemExit("This needs Debian's packages vde-switch and vde-wirefilter.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        middle, *ends = hosts = [_host(number, stack) for number in range(1, count + 2)]
        middle.run("ip link add name eth0 type bridge")
        for number, end in enumerate(ends):
            _join(middle, end, number, folder, stack)
        for host in hosts:
            host.run(f"ip address add {host.address}/24 dev eth0", "ip link set eth0 up")
        yield middle, ends


@contextmanager
def limited_hosts(rate: str) -> Iterator[tuple[Host, Host]]:
    """Two hosts with a link of this rate each way, and no delay. It needs no vde."""
    with ExitStack() as stack:
        near, far = hosts = _host(1, stack), _host(2, stack)
        near.run(f"ip link add name eth0 type veth peer name eth0 netns {far.namespace}")
        for host in hosts:
            host.run(
                f"ip address add {host.address}/24 dev eth0",
                "ip link set eth0 up",
                f"tc qdisc add dev eth0 root tbf rate {rate} burst 64k latency 50ms",
            )
        yield near, far


def _host(number: int, stack: ExitStack) -> Host:
    host = Host(f"ca-link-{secrets.token_hex(3)}", f"192.0.2.{number}")
    subprocess.run(["ip", "netns", "add", host.namespace], check=True)
    stack.callback(subprocess.run, ["ip", "netns", "delete", host.namespace])
    host.run("ip link set lo up")
    return host


def _join(middle: Host, end: Host, number: int, folder: Path, stack: ExitStack) -> None:
    """wirefilter delays the packets between two taps, and the kernel limits the rate into each."""

    def start(*words: str) -> None:
        quiet = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.STDOUT,
        }
        process = stack.enter_context(subprocess.Popen([*middle.prefix, *words], **quiet))
        stack.callback(process.kill)

    near, far, side, hub = f"near{number}", f"far{number}", f"side{number}", folder / str(number)
    middle.run(
        f"ip link add name {side} up type bridge",
        f"ip link add name to{number} type veth peer name eth0 netns {end.namespace}",
        f"ip link set to{number} master {side} up",
    )
    for tap, bridge in ((near, "eth0"), (far, side)):
        middle.run(
            f"ip tuntap add dev {tap} mode tap",
            f"ip link set {tap} master {bridge} up",
            f"tc qdisc add dev {tap} root tbf rate {RATE} burst 16k latency 100ms",
        )
    start("vde_switch", "--hub", "--tap", far, "--sock", str(hub))
    while not (hub / "ctl").exists():
        time.sleep(0.05)
    start("wirefilter", "-v", f"{hub}:tap://{near}", "-d", str(ONE_WAY_MS))
