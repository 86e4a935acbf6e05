"""`cloud-agents pool` as a process, with the commands that use it."""

import json
import os
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import pytest
import trustme

from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.errors import LoginError, UnavailableError
from cloud_agents.gateway import certificates
from cloud_agents.gateway.connections import MAX_ANONYMOUS
from cloud_agents.launch.housekeeping import Housekeeper
from cloud_agents.launch.running import running
from cloud_agents.launch.servers import free_port
from cloud_agents.pool.connection import Connection
from cloud_agents.pool.discovery import standing_pool
from cloud_agents.pool.pool import Pool
from tests.support.lab import begins, losses, wait_until
from tests.support.network import Network
from tests.support.samples import tiny_run
from tests.support.stack import COMMAND

UNSET = {"couchdb_url": None, "couchdb_user": None, "couchdb_password": None}


@pytest.fixture
def run_settings(rows):
    return tiny_run(rows) | {"jobs_per_step": 2, "batch_size": 2}


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch, couchdb_build):
    monkeypatch.setenv("CLOUD_AGENTS_HOME", str(tmp_path / "my home"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def start(spawn):
    def start(*flags, **options):
        pool = spawn("pool", *flags, **options)
        pool.wait_until(lambda: "The pool is up" in pool.log)
        return pool

    return start


@pytest.fixture
def config(run_settings):
    Path("run.yaml").write_text(json.dumps(run_settings | {"agents": 0, "lease_seconds": 3}))
    return ["--config", "run.yaml"]


def invited(command, name, *flags):
    return Connection.from_token(command("invite", name, *flags).out)


def test_one_invitation_serves_a_run_and_after_a_kill_a_sweep(
    start, spawn, config, calm_runs, run_settings
):
    with closing(Network()) as network:
        host, _ = network.add_host("home"), network.add_host("far")
        home, far = ([*network.on(name), *COMMAND] for name in ("home", "far"))
        pool = start("--listen", "0.0.0.0", command=home)
        token = subprocess.check_output([*home, "invite", "far"], text=True)
        elsewhere = os.environ | {"CLOUD_AGENTS_HOME": "far"}
        agent = spawn(
            "agent", "--join", token, "--threads=1", "--nice=0", command=far, env=elsewhere
        )
        run = spawn("train", *config, command=home)
        first = run.summary(Path("runs/default"))
        assert "will see the data and the model: far." in run.log

        pool.process.kill()
        wait_until(lambda: not standing_pool())
        start(command=home)
        sweep = spawn("sweep", *config, "seed=0,1", "output_dir=seeds", command=home)
        assert sweep.process.wait(240) == 0, sweep.log
        assert agent.log.count("Joining the run") == 3

        for change, address in (("delete", host), ("add", "192.0.2.99")):
            ip_words = ["ip", "address", change, f"{address}/24", "dev", "eth0"]
            subprocess.run([*network.on("home"), *ip_words], check=True)
        token = subprocess.check_output([*home, "invite", "later"], text=True)
        assert Connection.from_token(token).url == "https://192.0.2.99:6984"
        subprocess.run([*far, "status", "--join", token], env=elsewhere, check=True)
    for seed in (0, 1):
        summary = json.loads(Path(f"seeds/seed-{seed}/summary.json").read_text())
        alone = calm_runs(json.dumps(run_settings | ({"seed": 1} if seed else {})))
        assert summary["weights_sha256"] == alone["weights_sha256"]
        assert (summary["weights_sha256"] == first["weights_sha256"]) == (seed == 0)


def test_the_pool_shows_whom_it_has_seen_and_puts_a_revoked_agent_out(spawn, command, lab):
    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"https://127.0.0.1:{port}/_up", verify=False).is_success

    spawn("pool", "--port", port := free_port()).wait_until(answers)
    friend, other = invited(command, "friend"), invited(command, "other")
    agent = lab.add_agent("idle", connection=friend)

    def status():
        return json.loads(command("status", "--json").out)

    wait_until(lambda: [each["name"] for each in status()["agents"]] == ["idle"])
    assert {m["name"]: m["last_seen_seconds"] is None for m in status()["machines"]} == {
        "friend": False,
        "other": True,
    }
    assert command("doctor", "--only", "link", "--join", other.token()).status == 0
    with closing(Pool.open(friend)) as pool:
        assert pool.roles()
        assert command("revoke", "friend").status == 0
        with pytest.raises(LoginError):
            pool.documents.get(pool.name, "leader")
    assert isinstance(wait_until(lambda: agent.halt.reason), LoginError)


def test_a_run_keeps_its_turn_beside_anonymous_callers_and_through_the_pools_restart(
    start, command, lab, calm
):
    def kill_the_pool_once(job, compute):
        if begins(3, job) and not queued:
            queued.append(lab.start(**UNSET, output_dir="second", max_steps=1, lease_seconds=3))
            wait_until(lambda: json.loads(command("status", "--json").out)["queued"])
            pool.process.kill()
            pool.process.wait(30)
            wait_until(lambda: "The standing pool is down" in command("status").out)
            start()
        return compute()

    def guess():
        with httpx.Client(verify=ssl.create_default_context(cadata=friend.ca)) as client:
            while not run.done():
                with suppress(httpx.TransportError):
                    client.post(
                        f"{friend.url}/_session", json={"name": friend.user, "password": "?"}
                    )

    pool, queued = start("--port", port := free_port()), []
    friend = invited(command, "friend")
    del lab.settings["tensor_store"]
    with ExitStack() as stack:
        silent = [
            socket.create_connection(("127.0.0.1", port), 30) for _ in range(2 * MAX_ANONYMOUS)
        ]
        for link in silent:
            stack.enter_context(link)
        assert silent[0].recv(1) == b""
        lab.add_agent(connection=friend, meddle=kill_the_pool_once)
        run = lab.start(**UNSET, lease_seconds=3)
        for _ in range(4):
            threading.Thread(target=guess, daemon=True).start()
        assert run.result(120)["weights_sha256"] == calm["weights_sha256"]
        assert not queued[0].done()
    queued[0].result(120)

    with closing(Pool.open(standing_pool())) as admin:
        admin.documents.put(admin.name, {"_id": "gone", "state": "left"})
        Housekeeper(admin).clean_up()
        assert not admin.documents.get(admin.name, "gone")
        assert admin.documents.get(admin.name, "leader")["released"]


def test_a_full_disk_under_the_pool_is_named(start, command, lab, small_disk, monkeypatch, caplog):
    caplog.set_level("INFO")
    small_disk(home := Path("small").absolute())
    monkeypatch.setenv("CLOUD_AGENTS_HOME", str(home))
    del lab.settings["tensor_store"]
    start("--port", free_port())
    lab.start(**UNSET, lease_seconds=3)
    wait_until(lambda: "Waiting for an agent" in caplog.text)  # Its first tensors are stored.
    with suppress(OSError), (home / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**12))
    wait_until(lambda: "the pool's disk is full" in command("status").out)
    wait_until(lambda: "the pool's disk is full" in caplog.text)


def test_a_token_finds_the_pool_at_another_address_and_trusts_no_other(start, command, tmp_path):
    pool = start("--port", free_port())
    friend = invited(command, "friend")
    pool.process.terminate()
    pool.process.wait(30)
    assert not standing_pool()

    theirs = trustme.CA()
    theirs.cert_pem.write_to_path("ca.pem")
    theirs.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path("own.pem")
    url = f"https://localhost:{(port := free_port())}"
    own = start("--port", port, "--url", url, "--cert", "own.pem", "--ca-file", "ca.pem")
    later = invited(command, "later")
    assert later.ca.strip() == Path("ca.pem").read_text().strip()
    for connection in (later, friend.model_copy(update={"other_urls": [url]})):
        with closing(Pool.open(connection)) as reached:
            assert reached.roles() == ["cloud_agents-agent"]
    assert command("status", "--join", friend.token(), "--url", url).status == 0
    for words in (["invite", "eve"], ["status", "--join", friend.token()]):
        assert "only TLS" in command(*words, "--url", "http://elsewhere.invalid").err
    own.process.terminate()
    own.process.wait(30)
    assert f"The last start had --url {url}," in start("--port", port).log

    certificates.authority(tmp_path)
    impostor, heard = certificates.server_context(certificates.issue(tmp_path, ["localhost"])), []

    def listen():
        with suppress(OSError), impostor.wrap_socket(server.accept()[0], server_side=True) as link:
            heard.append(link.recv(4096))

    with socket.create_server(("127.0.0.1", 0)) as server:
        (listener := threading.Thread(target=listen)).start()
        misled = friend.model_copy(update={"url": f"https://localhost:{server.getsockname()[1]}"})
        with (
            closing(Pool.open(misled)) as reached,
            pytest.raises(UnavailableError, match="no password"),
        ):
            reached.roles()
        listener.join()
    assert not heard


def test_detached_runs_queue_and_stop_saves_one_and_unqueues_the_other(start, command, config, lab):
    start("--port", free_port())
    try:
        assert command("train", "--detach", *config, "data=absent.csv", "output_dir=x").status == 2
        for name in ("a", "b"):
            ended = command("train", *config, "--detach", "max_steps=100000", f"output_dir={name}")
            assert (ended.status, "It goes on" in ended.out) == (0, True), ended.err
        lab.add_agent(connection=invited(command, "friend"))
        wait_until(
            lambda: losses(Path("a")) and json.loads(command("status", "--json").out)["queued"]
        )
        assert "several are going" in command("stop").err
        assert command("stop", "output_dir=b").status == 0
        assert json.loads(command("runs", "a", "--json").out)["runs"][0]["state"] == "running"
        assert command("stop").status == 0
    finally:
        for each in running():
            each.process().kill()
    last_step, _ = losses(Path("a"))[-1]
    assert CheckpointStore(Path("a")).peek().state.step == last_step
    assert f"Saved step {last_step} " in Path("a/train.log").read_text()
    assert not losses(Path("b"))
