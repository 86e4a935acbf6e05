import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cloud_agents.launch.ray_agents import loopback_environment
from tests.support.lab import wait_until

CLUSTER = Path(__file__).parents[1] / "support/ray_cluster.py"


@pytest.fixture
def loopback():
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        yield os.environ | loopback_environment(Path(home))


def test_agents_follow_a_clusters_nodes_and_the_weights_stay(loopback, lab, spawn, calm, command):
    def order(line):
        cluster.process.stdin.write(line + b"\n")
        cluster.process.stdin.flush()

    def ready():
        return {agent.id for agent in lab.client.get_active_agents() if agent.state == "ready"}

    cluster = spawn(CLUSTER, command=[sys.executable], env=loopback, stdin=subprocess.PIPE)
    address = cluster.wait_until(lambda: re.search(r"^address (\S+)", cluster.log, re.MULTILINE))[1]
    config = lab.command_line(ray_address=address, agents="auto", tensor_store="couchdb")
    run = spawn("train", *config, "lease_seconds=5", env=loopback)
    before = run.wait_until(lambda: len(found := ready()) == 2 and found)
    assert all(agent.startswith(f"{lab.pool.name}-ray-") for agent in before)
    run.wait_for_step(lab.output, 2)

    # A restart takes longer than this run, so the run is held while the nodes change.
    run.process.suspend()
    order(b"remove")
    order(b"add 2")  # Ray takes our word for the node's two GPUs, and the agents fall back.
    after = cluster.wait_until(lambda: len(found := ready()) == 2 and not found & before and found)
    assert len(lab.losses()) < 24
    run.process.resume()

    assert run.summary(lab.output)["weights_sha256"] == calm["weights_sha256"]
    assert any(agent in (lab.output / "jobs.jsonl").read_text() for agent in after)
    assert command("export", *config).status == 0
    assert not lab.pool.documents.get("_users", f"org.couchdb.user:{min(before).split('.')[0]}")


def test_launch_serves_a_pool_from_a_token_until_it_is_stopped(lab, spawn, calm, command):
    lab.settings["tensor_store"] = "couchdb"
    assert command("invite", "ann", *lab.command_line(), "--to", "token").status == 0
    launcher = spawn("launch", "--agents", 1, "--threads", 1, "--join", "token")
    assert lab.train()["weights_sha256"] == calm["weights_sha256"]
    assert launcher.family()
    launcher.process.terminate()
    assert launcher.process.wait(60) == 143
    assert not launcher.family()
    assert not lab.client.get_agents()[0]


def test_ray_launches_an_agent_of_two_devices_whose_ranks_end_with_it(lab, spawn, calm):
    flags = ["--agents", 1, "--threads", 1, "--devices", 2, "--parallel", "fsdp"]
    launcher = spawn("launch", *flags, *lab.command_line())
    run = lab.start(max_steps=1, lr_decay_steps=24)
    summary = run.result(240)
    assert summary["tokens"] > 0
    assert lab.losses()[0][1] == pytest.approx(calm["losses"][0][1], rel=0.01)
    profiles = {
        job["result"]["outcome"]["profile"]["devices"] for job in lab.jobs() if job["result"]
    }
    assert profiles == {2}
    assert (
        sum(
            "cloud_agents.engine.parallel.processes" in each.cmdline() for each in launcher.family()
        )
        == 2
    )
    launcher.process.kill()
    wait_until(lambda: not launcher.family())
