"""The compose file, checked and run with no Docker engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cloud_agents.launch.servers import free_port
from cloud_agents.transport.store_folder import remove_store
from tests.support.programs import program
from tests.support.samples import tiny_run

ROOT = Path(__file__).parents[2]
# What the image's own entry point does: it makes the admin of the two variables.
ENTRY_POINT = """#!/bin/sh
printf '[admins]\\n%s = %s\\n' "$COUCHDB_USER" "$COUCHDB_PASSWORD" >>{local}
exec "$@" -couch_ini {home}/etc/default.ini {root}/docker/couchdb.ini {local}
"""
LOCAL = """[couchdb]
database_dir = {data}
view_index_dir = {data}
[chttpd]
bind_address = 127.0.0.1
port = {port}
"""


def resolved(*files):
    flags = [word for name in ("compose.yaml", *files) for word in ("-f", ROOT / name)]
    command = [program("docker-compose"), *flags, "--env-file", os.devnull, "--profile", "*"]
    return json.loads(subprocess.check_output([*command, "config", "--format", "json"]))["services"]


def test_nothing_is_open_to_the_network_or_holds_a_password():
    services = resolved()
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2
    assert not any(
        "COUCHDB_PASSWORD" in service.get("environment", {}) for service in services.values()
    )
    assert "secrets" not in [volume["source"] for volume in services["agent"]["volumes"]]
    assert services["agent"]["deploy"]["replicas"] == 2
    for name in ("couchdb", "gateway", "agent", "tls"):
        assert services[name]["healthcheck"]["test"]
        assert services[name]["restart"] == "unless-stopped"


def test_only_the_gateway_reaches_couchdb_and_it_has_the_address_in_released_tokens():
    services = resolved()
    networks = {name: set(service["networks"]) for name, service in services.items()}
    assert networks["couchdb"] == {"behind"}
    assert {name for name in services if "behind" in networks[name]} == {"couchdb", "gateway"}
    assert services["gateway"]["networks"]["default"]["aliases"] == ["couchdb"]
    assert [port["published"] for port in services["gateway"]["ports"]] == ["5984"]


def test_the_override_gives_the_agents_gpus():
    agent = resolved("compose.gpu.yaml")["agent"]
    assert agent["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_every_image_passes_hadolint_and_runs_as_a_user():
    hadolint = Path(sys.executable).with_name("hadolint")
    if sys.platform != "linux":
        pytest.skip("hadolint is installed only on Linux")
    subprocess.run([hadolint, ROOT / "docker/Dockerfile"], check=True)
    stages = (ROOT / "docker/Dockerfile").read_text().split("\nFROM ")[1:]
    assert {stage.split()[2] for stage in stages} == {
        s["build"]["target"] for s in resolved().values()
    }
    assert all("\nUSER 5984" in stage for stage in stages)


class Services:
    """Runs a service's command here: its volumes become folders, and its network loopback."""

    def __init__(self, spawn, folder, couchdb_build):
        self.definitions, self._spawn, self._folder = resolved(), spawn, folder
        self.port, self.tls_port, self._behind = free_port(), free_port(), free_port()
        (data := self.volume("database")).mkdir()
        (local := folder / "local.ini").write_text(LOCAL.format(data=data, port=self._behind))
        (entry := folder / "entry").write_text(
            ENTRY_POINT.format(local=local, home=couchdb_build, root=ROOT)
        )
        entry.chmod(0o700)
        (folder / "vm.args").write_text("-noinput\n")
        self._everywhere = {
            "/docker-entrypoint.sh": entry,
            "/opt/couchdb/bin/couchdb": couchdb_build / "bin/couchdb",
            "/etc/caddy": ROOT / "docker",
            "couchdb:5984": f"127.0.0.1:{self.port}",
            "database:5984": f"127.0.0.1:{self._behind}",
            "0.0.0.0": "127.0.0.1",
            "6984": self.tls_port,
        }
        tools = [ROOT / "docker", Path(sys.executable).parent, Path(program("caddy")).parent]
        self._image = {
            "PATH": os.pathsep.join([*map(str, tools), os.defpath]),
            "HOME": str(folder),
            "COUCHDB_ARGS_FILE": str(folder / "vm.args"),
        }

    def volume(self, source):
        return self._folder / Path(source).name

    def start(self, name, *command):
        service, places = self.definitions[name], dict(self._everywhere)
        places["5984"] = self._behind if name == "couchdb" else self.port
        for mount in service["volumes"]:
            places[mount["target"]] = self.volume(mount["source"])
            places[mount["target"]].mkdir(exist_ok=True)

        def here(text):
            return re.sub("|".join(map(re.escape, places)), lambda m: str(places[m[0]]), text)

        env = self._image | {
            key: here(value) for key, value in service.get("environment", {}).items()
        }
        return self._spawn(*map(here, command or service["command"]), command=(), env=env)

    def is_healthy(self, name):
        return not self.start(
            name, *self.definitions[name]["healthcheck"]["test"][1:]
        ).process.wait()


def test_the_services_commands_train_a_whole_run(
    spawn, couchdb_build, tmp_path, rows, calm, command, request
):
    services = Services(spawn, tmp_path, couchdb_build)
    couchdb = services.start("couchdb")
    couchdb.wait_until(lambda: services.is_healthy("couchdb"))
    request.addfinalizer(lambda: remove_store(services.volume("tensors")))
    services.start("gateway").wait_until(lambda: services.is_healthy("gateway"))
    for _ in range(2):  # Every `up` runs it again.
        invitation = services.start("invite")
        assert invitation.process.wait(60) == 0, invitation.log
    agents = [services.start("agent") for _ in range(2)]
    assert services.is_healthy("agent")

    services.volume("config").mkdir()
    (services.volume("config") / "train.yaml").write_text(json.dumps(tiny_run(rows)))
    summary = services.start("coordinator").summary(services.volume("runs") / "default")
    assert summary["examples"] == calm["examples"]
    assert summary["eval_loss"] == pytest.approx(calm["eval_loss"], rel=1e-5)
    assert list(services.volume("tensors").glob("*-tensors-*"))
    assert all("Serving the pool" in agent.log for agent in agents)

    # The documented ways in: from the host by .env, and from elsewhere through the TLS service.
    lines = services.start("couchdb", "pool-env", str(services.port))
    assert lines.process.wait() == 0
    Path(".env").write_text(lines.log)
    front = services.start("tls")
    front.wait_until(lambda: "certificate obtained" in front.log)
    ca = services.volume("certificates") / "caddy/pki/authorities/local/root.crt"
    token = command(
        "invite", "far", "--url", f"https://localhost:{services.tls_port}", "--ca-file", ca
    )
    front.wait_until(lambda: not command("doctor", "--only", "link", "--join", token.out).status)
    password = (services.volume("secrets") / "password").read_text()
    assert len(password) == 48
    assert not any(password in each.log for each in (couchdb, invitation, *agents))
