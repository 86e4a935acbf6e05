"""Hosts in network namespaces of the test's own, joined by a switch that leads nowhere else."""

import secrets
import shutil
import subprocess

import pytest


def ip(*words):
    subprocess.run(["ip", *" ".join(words).split()], check=True, capture_output=True)


class Network:
    def __init__(self):
        self._prefix, self._made = f"ca{secrets.token_hex(3)}-", []
        if not shutil.which("ip"):
            pytest.skip("network namespaces need Linux and iproute2")
        try:
            self._switch = self._namespace("switch")
        except subprocess.CalledProcessError:
            pytest.skip("this user may not make network namespaces")
        ip("-n", self._switch, "link add br0 up type bridge")

    def add_host(self, name):
        """Returns its address."""
        namespace = self._namespace(name)
        address = f"192.0.2.{len(self._made)}"
        ip("-n", self._switch, "link add to-" + name, "type veth peer eth0 netns", namespace)
        ip("-n", self._switch, "link set to-" + name, "master br0 up")
        ip("-n", namespace, "address add", f"{address}/24", "dev eth0")
        ip("-n", namespace, "link set eth0 up")
        return address

    def on(self, name):
        return ["ip", "netns", "exec", self._prefix + name]

    def plug(self, name, *, connected):
        """The host is told nothing: its packets are simply lost."""
        ip("-n", self._switch, "link set to-" + name, "master br0" if connected else "nomaster")

    def close(self):
        for namespace in self._made:
            ip("netns delete", namespace)

    def _namespace(self, name):
        ip("netns add", namespace := self._prefix + name)
        self._made.append(namespace)
        ip("-n", namespace, "link set lo up")
        return namespace
