"""A command says what will happen before it does, and its hint is the right one."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.lab import metrics, wait_until
from tests.support.samples import pretrained

pytestmark = pytest.mark.two_jobs


def test_a_dry_run_refuses_a_changed_setting_as_train_does(lab, command):
    lab.train_until(2)
    endings = [command("train", *flag, *lab.command_line(seed=5)) for flag in ([], ["--dry-run"])]
    assert [(each.status, "seed was 0 and is now 5" in each.err) for each in endings] == [
        (2, True)
    ] * 2


@pytest.mark.parametrize(
    ("more", "named"), [({}, "the coordinator needs"), ({"lora": True}, "no agent can train")]
)
def test_a_dry_run_refuses_a_model_that_does_not_fit(
    lab, command, base_model, monkeypatch, more, named
):
    monkeypatch.setattr("cloud_agents.system.machine.memory", lambda: 100)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(total=10**8 * bool(more)))
    local = pretrained(base_model, couchdb_url=None, agents=1, **more)
    ended = command("train", "--dry-run", *lab.command_line(**local))
    assert (ended.status, named in ended.err, "examples: 27" in ended.out) == (2, True, True)


def test_a_bare_status_finds_the_only_run(lab, command):
    embedded = {"couchdb_url": None, "tensor_store": "auto", "embedded_database": "sqlite"}
    lab.start(output_dir="runs/kube", **embedded)
    wait_until(Path("runs/kube/report.html").exists)
    assert json.loads(command("status", "--json").out)["run"]["name"] == "kube"
    Path("runs/other").mkdir()
    shutil.copy("runs/kube/run.json", "runs/other")
    assert "several runs: runs/kube, runs/other" in command("status").err


def test_a_run_made_longer_first_tells_of_its_rates_jump_and_how_to_avoid_it(lab, command, caplog):
    lab.add_agent()
    lab.train(min_lr=1e-5)
    command("train", "--dry-run", *lab.command_line(min_lr=1e-5, num_epochs=3))
    assert "learning rate jumps from" in caplog.text and "lr_decay_steps=8" in caplog.text
    caplog.clear()
    assert lab.train(min_lr=1e-5, num_epochs=3, lr_decay_steps=8)["bit_exact"]
    rates = [line["learning_rate"] for line in metrics(lab.output) if "loss" in line]
    assert (rates[8:], "jumps" in caplog.text) == ([1e-5] * 4, False)


def test_exported_weights_have_the_users_umask(lab, base_model):
    before = os.umask(0o027)
    try:
        lab.add_agent()
        lab.train(**pretrained(base_model, lora={"r": 2}, max_steps=1))
    finally:
        os.umask(before)
    files = [path for name in ("model", "adapter") for path in (lab.output / name).iterdir()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
