import subprocess
import sys

import pytest

from cloud_agents.system import machine
from tests.support.stack import COMMAND

LIMITS = {
    "v2": {"cpu.max": "50000 100000", "memory.max": "1000000"},
    "v1": {
        "cpu/cpu.cfs_quota_us": "50000",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "1000000",
    },
}


@pytest.mark.parametrize("version", LIMITS)
def test_a_container_has_its_own_limits(version, tmp_path):
    for name, text in LIMITS[version].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (machine.cores(tmp_path), machine.memory(tmp_path)) == (1, 1_000_000)


def test_a_container_without_limits_has_its_hosts(tmp_path):
    host = machine.cores(tmp_path), machine.memory(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert (machine.cores(tmp_path), machine.memory(tmp_path)) == host


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
@pytest.mark.parametrize("kilobytes", [800_000, 1_000_000])
def test_too_little_address_space_is_one_message(kilobytes):
    words = ["sh", "-c", f'ulimit -v {kilobytes}; exec "$@"', "sh", *COMMAND, "train"]
    ended = subprocess.run(words, capture_output=True, text=True)
    (message,) = ended.stderr.splitlines()
    assert (ended.returncode, "`ulimit -v` allows" in message) == (1, True)
