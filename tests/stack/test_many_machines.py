"""The database, the coordinator and each agent on a host of their own."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import trustme

from cloud_agents.checkpoints.journal import LEDGER, read_journal
from cloud_agents.pool.connection import Connection
from cloud_agents.transport.store_folder import tiers_of
from tests.support.lab import PASSWORD, losses
from tests.support.network import Network
from tests.support.programs import program
from tests.support.samples import pretrained, save_model
from tests.support.stack import COMMAND

COUCHDB = """
import sys, threading
from pathlib import Path
sys.path.append(sys.argv[2])
from tests.support.couchdb import couchdb_server
with couchdb_server(Path("couchdb"), sys.argv[1], port=5984):
    print("up", flush=True)
    threading.Event().wait()
"""
FRONT = """{
	admin off
	auto_https off
}
:6984 {
	tls server.pem server.pem
	handle_path /a/prefix/* {
		reverse_proxy 127.0.0.1:5984
	}
}
"""
TUNNEL = Path(__file__).parents[1] / "support/tunnel.py"
# `ip netns exec` gives each command mounts of its own, so this hides a folder from it alone.
HIDING = ["sh", "-c", 'mount -t tmpfs none "$0" && cd "$0" && exec "$@"']


@pytest.fixture
def network():
    with closing(Network()) as network:
        yield network


def start_database(network, spawn):
    """Its host, with a web server of the user's own in front, and a proxy that leads there."""
    host, python = network.add_host("db"), [*network.on("db"), sys.executable]
    server = spawn("-c", COUCHDB, PASSWORD, Path(__file__).parents[2], command=python)
    server.wait_until(lambda: "up" in server.log)
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path("server.pem")
    Path("Caddyfile").write_text(FRONT)
    home = os.environ | dict.fromkeys(["XDG_DATA_HOME", "XDG_CONFIG_HOME"], str(Path.cwd()))
    front = spawn(program("caddy"), "run", command=network.on("db"), env=home)
    front.wait_until(lambda: "serving initial configuration" in front.log)
    return host, spawn(TUNNEL, f"{host}:3128", f"{host}:6984", command=python)


def test_separate_hosts_and_a_partition_give_one_machines_weights(
    network, spawn, lab, couchdb_build, tmp_path, tmp_path_factory, monkeypatch
):
    """One agent reaches the database through a proxy."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    base = save_model(tmp_path / "base", attention_dropout=0.1)
    lab.settings |= pretrained(base, lora={"r": 4}, max_steps=30, tensor_store="couchdb")
    lab.settings["gradient_accumulation_steps"] = 3
    lab.add_agent(options={"model_folders": (base,)})
    expected, output = lab.train(), tmp_path / "far apart"

    host, proxy = start_database(network, spawn)
    database = {"couchdb_url": f"https://{host}:6984/a/prefix", "couchdb_ca_file": "ca.pem"}
    config = lab.command_line(**database, output_dir=str(output), lease_seconds=2)
    network.add_host("boss")
    boss = [*network.on("boss"), *COMMAND]
    agents = {}
    for name, way in {"one": "", "two": f"http://{host}:3128"}.items():
        network.add_host(name)
        token = subprocess.check_output([*boss, "invite", name, *config], text=True)
        env = os.environ | {"CLOUD_AGENTS_JOIN": token, "HTTPS_PROXY": way}
        blind = [*network.on(name), *HIDING, tmp_path_factory.getbasetemp(), *COMMAND]
        agents[name] = spawn(
            "agent", "--name", name, "--threads", 1, "--nice", 0, command=blind, env=env
        )
    for agent in agents.values():
        agent.wait_until(lambda agent=agent: "Serving the pool" in agent.log)
    agents["two"].process.suspend()  # So the first step proves that the other has joined.
    run = spawn("train", *config, command=boss)

    run.wait_for_step(output, 1)
    network.plug("one", connected=False)
    run.wait_until(lambda: re.search(r"\bone\b.* has gone silent", run.log))
    agents["two"].process.resume()
    run.wait_for_step(output, len(losses(output)) + 2)
    network.plug("db", connected=False)
    for name, agent in agents.items():
        assert "Receiving the base model through the pool" in agent.log
        assert not subprocess.check_output([*network.on(name), "ss", "-Hltun"])
        assert not Path(f"/proc/{agent.process.pid}/root{tmp_path}").exists()
    assert psutil.wait_procs([run.process], timeout=4)[1], "the partition came after the end"
    network.plug("db", connected=True)
    network.plug("one", connected=True)

    summary = run.summary(output)
    assert (summary["weights_sha256"], summary["bit_exact"]) == (expected["weights_sha256"], True)
    assert losses(output) == lab.losses()
    assert all(f".{name}." in (output / "jobs.jsonl").read_text() for name in agents)
    assert "CONNECT" in proxy.log


def test_a_local_and_a_joined_agent_outlive_the_gateways_death_in_mid_upload(
    network, spawn, config, output, calm_runs, run_settings, tmp_path_factory
):
    def is_half_uploaded():
        """Whether a gradient of the far agent has its file, and its one chunk is not whole."""
        with suppress(FileNotFoundError):
            found = [path for tier in tiers_of(store) for path in tier.glob("*/*-far.*")]
            return any(path.read_bytes()[-17] == 0 for path in found)

    def is_frozen_in_mid_upload():
        if is_half_uploaded():
            gateway.suspend()
            if is_half_uploaded():
                return True
            gateway.resume()
        return False

    def link(*change):
        subprocess.run([*network.on("far"), "tc", "qdisc", *change], check=True)

    host, store = network.add_host("home"), output / "database/tensors"
    network.add_host("far")
    home = [*network.on("home"), *COMMAND]
    steps = 60  # The local agent loads its model while the other goes on.
    settings = ["open_to_lan=true", "agents=0", "job_timeout=600", f"max_steps={steps}"]
    run = spawn("train", *config, *settings, command=home)
    port = urlsplit(run.wait_until(lambda: Connection.read(output)).lan_url).port
    invite = [*home, "invite", "far", "--url", f"https://{host}:{port}", *config]
    blind = [*network.on("far"), *HIDING, tmp_path_factory.getbasetemp(), *COMMAND]
    token = subprocess.check_output(invite, text=True)
    spawn("agent", "--join", token, "--nice=0", "--threads=1", "--name=far", command=blind)
    local = spawn("agent", *config, "--name", "local", command=home)
    local.wait_until(lambda: "Serving the pool" in local.log)
    local.process.suspend()
    run.wait_for_step(output, 1)

    link("add", "dev", "eth0", "root", "tbf", "rate", "500kbit", "burst", "8k", "latency", "1s")
    (gateway,) = [process for process in run.family() if "gateway" in process.cmdline()]
    run.wait_until(is_frozen_in_mid_upload)
    gateway.kill()
    link("del", "dev", "eth0", "root")
    run.wait_for_step(output, len(losses(output)) + 1)
    local.process.resume()

    summary, calm = run.summary(output), calm_runs(json.dumps(run_settings | {"max_steps": steps}))
    assert (summary["weights_sha256"], summary["bit_exact"]) == (calm["weights_sha256"], True)
    teams = [line["agents"] for line in read_journal(output / LEDGER)]
    assert {"far", "local"} in [{agent.split(".")[1] for agent in agents} for agents in teams]
