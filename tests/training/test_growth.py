"""Everything that grows has a bound, or a `clean` that frees it."""

import gc
import json
import re
import shutil
from pathlib import Path

import pytest

from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import load_settings
from cloud_agents.training.loading import load_run
from cloud_agents.transport.mapped import MappedStore
from cloud_agents.transport.store_folder import BUFFERS, tiers_of
from tests.support.lab import wait_until

pytestmark = pytest.mark.two_jobs


def job_databases(lab):
    names = lab.pool.documents.databases(f"{lab.pool.name}-")
    return sorted(int(re.search(r"term(\d+)-jobs", name)[1]) for name in names)


def test_keep_epochs_leaves_the_newest_and_the_best(lab):
    lab.add_agent()
    rising = {"learning_rate": 0.5, "lr_scheduler": "constant", "warmup_steps": 40, "eval_steps": 1}
    summary = lab.train(keep_epochs=2, max_steps=12, steps_per_epoch=1, **rising)
    assert summary["best_step"] < 11
    assert list(CheckpointStore(lab.output).by_step()) == [summary["best_step"], 11, 12]


def test_a_dry_run_gives_the_disk_and_a_run_warns_if_that_will_not_fit(
    lab, command, monkeypatch, caplog
):
    stated = re.search(
        r"disk: up to ([\d.]+) MB",
        command("train", "--dry-run", *lab.command_line(save_steps=1)).out,
    )
    monkeypatch.setattr("cloud_agents.system.machine.free_disk", lambda path: 10**6)
    lab.add_agent()
    lab.train(save_steps=1)
    assert re.search("will need .* which has 0.001 GB free.* keep_epochs", caplog.text)
    used = sum(path.stat().st_size for path in lab.output.rglob("*") if path.is_file())
    assert used < float(stated[1]) * 1e6 < 1.5 * used


def test_a_pool_keeps_its_recent_databases_and_all_that_a_release_made(lab, command):
    released = lab.pool.jobs_database("0a", 0)
    lab.pool.documents.create_database(released, "jobs")
    run = {"_id": "run", "recipe": {"architecture": {}}, "layout": {}}
    lab.pool.documents.put(released, run)
    lab.add_agent()
    for steps in range(1, 5):
        lab.train(max_steps=steps)
    assert job_databases(lab) == [0, 3, 4]
    listed = command("clean", "--databases", "--list", *lab.command_line())
    assert (listed.out.count("Would remove"), job_databases(lab)) == (2, [0, 3, 4])
    assert released in command("clean", "--databases", *lab.command_line()).out
    assert job_databases(lab) == [4]
    for number in range(10):
        lab.train(max_steps=1, eval_fraction=0, output_dir=f"run{number}")
    assert job_databases(lab) == list(range(5, 15))


@pytest.mark.parametrize("compression", ["none", "int8"])
def test_a_run_that_is_over_gives_its_shared_memory_back(lab, request, compression):
    def only_the_last_weights_are_left():
        MappedStore(lab.store).trim()
        return len(list((memory / BUFFERS).iterdir())) == 1

    if (memory := tiers_of(lab.store)[0]) == lab.store:
        pytest.skip("this system has no shared memory")
    gc.disable()  # It may not run for hours in an idle agent, or in a notebook.
    request.addfinalizer(gc.enable)
    lab.add_agent()
    lab.train(compression=compression)
    wait_until(only_the_last_weights_are_left)


def test_clean_frees_the_token_cache_but_not_what_a_run_has_open(
    lab, command, monkeypatch, tmp_path
):
    monkeypatch.setenv("CLOUD_AGENTS_CACHE", str(tmp_path / "cache"))
    plan = load_run(load_settings(lab.settings)).plan
    (in_use,) = [path for path in tmp_path.glob("cache/tokens-*/*") if path.is_dir()]
    released = shutil.copytree(in_use, tmp_path / "cache/tokens-v1" / in_use.name)
    assert f"Would remove {released}" in command("clean", "--cache", "--list").out
    assert command("clean", "--cache").out.count("Removed") == 1
    assert (released.exists(), in_use.exists(), len(plan.corpus.train)) == (False, True, 27)


def test_clean_frees_the_times_of_jobs_and_keeps_the_other_events(lab, command):
    lab.add_agent()
    lab.train()
    assert "Removed the times of" in command("clean", "--events", *lab.command_line()).out
    lines = (lab.output / "events.jsonl").read_text().splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["joined"]


def test_clean_frees_a_holders_shards_of_finished_runs_alone(lab, command):
    def runs_held():
        return {json.loads(path.read_text())["run_name"] for path in Path("held").glob("*.json")}

    holder = lab.add_agent(options={"shard_dir": Path("held")})
    replicated = {"checkpoint_replicas": 1, "lease_seconds": 2}
    lab.train(**replicated, run_name="over", output_dir="over", max_steps=2)
    going = lab.start(**replicated, run_name="going", max_steps=10**5)
    wait_until(lambda: runs_held() == {"over", "going"})
    assert "another agent is using" in command("clean", "--shard-dir", "held").err
    going.coordinator.stop()
    holder.leave()
    wait_until(lambda: "finished run over" in command("clean", "--shard-dir", "held").out)
    assert runs_held() == {"going"}
