"""Other people's programs that the tests run, from conda-forge."""

import platform
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from cloud_agents.launch.programs import installed
from cloud_agents.launch.servers import free_port
from cloud_agents.system import machine
from tests.support.lab import PASSWORD
from tests.support.stack import Launched

BUCKET = "tensors"
USERS_CACHE = machine.cache_folder()


def program(package, name=None):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip(f"the tests take {package} from conda-forge's builds for Linux on x86-64")
    return str(installed(package, USERS_CACHE) / "bin" / (name or package))


@contextmanager
def seaweedfs(folder):
    """An S3 server on loopback, with one bucket. Yields the environment that reaches it."""
    weed, ports = program("seaweedfs", "weed"), set()
    while len(ports) < 8:
        ports.add(free_port())
    parts = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    port = dict(zip(parts, ports, strict=True))
    login = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": PASSWORD}
    command = [weed, "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=20"]
    command += ["-volume.minFreeSpace=100MiB", "-master.raftHashicorp"]
    command += [f"-{part}={number}" for part, number in port.items()]
    endpoint = f"http://127.0.0.1:{port['s3.port']}"
    create = ["curl", "-sf", "--noproxy", "*", "-XPUT", "--aws-sigv4", "aws:amz:us-east-1:s3"]
    create += ["-u", ":".join(login.values()), f"{endpoint}/{BUCKET}"]
    with closing(Launched(command, folder / "log", cwd=folder, env=login)) as server:
        server.wait_until(lambda: not subprocess.run(create, capture_output=True).returncode)
        yield login | {"AWS_ENDPOINT": endpoint}
