"""The coordinator's machine and the database are lost, and two of five holders with them."""

import json
import shutil

from tests.support.lab import wait_until

NAMES = ["a", "b", "c", "d", "e"]


def test_the_same_command_restores_the_run_from_the_rest(lab, spawn, calm, command, tmp_path):
    def replicated():
        found = json.loads(command("status", "--json", *config).out)["checkpoints"]
        return [each for each in found if all(shard["copies"] == 3 for shard in each["shards"])]

    lab.settings["tensor_store"] = "couchdb"
    config = lab.command_line(checkpoint_replicas=3, lease_seconds=5)
    token = command("invite", "holders", *config).out.strip()
    holders = {}
    for name in NAMES:
        flags = ["--name", name, "--machine", name, "--shard-dir", tmp_path / name, "--threads", 1]
        holders[name] = spawn("agent", "--join", token, "--shard-gb", 0.0033, *flags)
    wait_until(lambda: len([a for a in lab.client.get_agents()[0] if a.holding]) == 5)
    first = spawn("train", *config)
    first.wait_until(replicated)
    first.process.kill()
    first.process.wait()
    assert len(lab.losses()) < 24

    shard, *others = replicated()[-1]["shards"]
    assert others
    shutil.rmtree(lab.output)
    for database in lab.pool.documents.databases(lab.pool.name):
        lab.pool.documents.drop_database(database)
    for name in shard["holders"][:2]:
        holders[name].process.kill()

    second = spawn("train", *config)
    summary = second.summary(lab.output)
    assert "from the holders" in second.log and "Resuming after step" in second.log
    assert (summary["weights_sha256"], lab.losses()) == (calm["weights_sha256"], calm["losses"])
