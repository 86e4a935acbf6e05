"""Running the same command again resumes the run, and any other command is refused."""

import errno
import logging
import shutil
from pathlib import Path

import pytest
import torch

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.errors import ConfigError, DiskError, StoppedError
from cloud_agents.training.weights import MasterWeights
from tests.support.lab import metrics, wait_until
from tests.support.samples import write_rows

pytestmark = pytest.mark.two_jobs


def saved(lab):
    return sorted(path.stem.removeprefix("checkpoint_") for path in lab.output.rglob("*.pt"))


def assert_calm(lab, summary, calm):
    assert lab.losses() == calm["losses"]
    for key in ("weights_sha256", "examples", "tokens", "eval_loss", "bit_exact"):
        assert summary[key] == calm[key]


@pytest.mark.parametrize("step", [2, 4, 7])
def test_a_stopped_run_resumes_to_the_unbroken_runs_weights(lab, calm, step, caplog):
    """Step 4 ends an epoch, so it is saved before the stop comes."""
    caplog.set_level(logging.INFO)
    assert isinstance(lab.train_until(step), StoppedError)
    assert f"Saved step {step} in {CheckpointStore(lab.output).find('last')}." in caplog.messages
    assert CheckpointStore(lab.output).peek().state.step == step
    lab.add_agents(2)
    assert_calm(lab, lab.train(), calm)
    assert [line["step"] for line in metrics(lab.output) if "eval_loss" in line] == [0, 8]


def test_an_epochs_checkpoint_loads_with_plain_torch(lab):
    lab.add_agent()
    lab.train()
    assert saved(lab) == ["epoch_0", "epoch_1"]
    found = torch.load(lab.output / "checkpoints/checkpoint_epoch_1.pt", weights_only=True)
    assert found["epoch"] == 1
    assert len(found["optimizer_state_dict"]["state"]) == len(found["model_state_dict"])


def test_a_finished_run_says_so_and_needs_no_agent(lab, caplog):
    agent = lab.add_agent()
    summary = lab.train()
    agent.leave()
    caplog.set_level(logging.INFO)
    assert lab.train() == summary
    assert "already finished" in caplog.text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"learning_rate": 0.5}, "learning_rate was 0.001 and is now 0.5"),
        ({"seed": 7}, "seed was 0"),
        ({"batch_size": 3}, "the global batch was 8 and is now 12"),
        ({"num_epochs": 1}, "had 8 steps"),
        ({"data": "other.jsonl"}, "data_sha256"),
    ],
)
def test_resuming_with_what_changes_the_result_is_refused(lab, change, named):
    write_rows(Path("other.jsonl"), 31)
    lab.train_until(2)
    before = {path: path.read_bytes() for path in lab.output.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match=named):
        lab.train(**change)
    assert before == {path: path.read_bytes() for path in lab.output.rglob("*") if path.is_file()}


def test_a_finished_model_without_its_checkpoints_is_not_replaced(lab):
    lab.add_agent()
    lab.train(max_steps=1)
    shutil.rmtree(lab.output / "checkpoints")
    with pytest.raises(ConfigError, match="finished model but no checkpoint"):
        lab.train()
    assert (lab.output / "summary.json").exists()


def test_a_run_made_longer_ends_where_the_longer_run_would(lab, calm):
    lab.add_agent()
    lab.train(num_epochs=1, lr_decay_steps=8)
    assert_calm(lab, lab.train(lr_decay_steps=8), calm)


def test_another_split_of_the_global_batch_is_allowed_and_ends_bit_equality(lab, calm):
    lab.train_until(3)
    lab.add_agent()
    summary = lab.train(jobs_per_step=4, batch_size=1)
    assert (summary["bit_exact"], summary["tokens"]) == (False, calm["tokens"])
    assert "split another way after step 3" in summary["bit_exact_reason"]


def test_a_half_applied_step_is_never_saved(lab, calm, monkeypatch):
    apply = MasterWeights.step

    def break_halfway(*arguments):
        apply(*arguments)
        if len(lab.losses()) == 5:
            raise RuntimeError("in the middle of step 6")

    lab.add_agent()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="step 6"):
        patch.setattr(MasterWeights, "step", break_halfway)
        lab.train()
    assert saved(lab) == ["epoch_0"]
    assert_calm(lab, lab.train(), calm)


@pytest.mark.parametrize("when", ["before a save", "during a save", "during a step"])
def test_a_full_disk_leaves_the_last_good_checkpoint(lab, calm, monkeypatch, when):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def write_half(checkpoint, path):
        path.write_bytes(b"PK half of it")
        no_space()

    lab.train_until(2)
    lab.add_agent()
    full = shutil.disk_usage(".")._replace(free=1000)
    with monkeypatch.context() as patch, pytest.raises(DiskError, match=r"No space|MB free"):
        if when == "before a save":
            patch.setattr(shutil, "disk_usage", lambda path: full)
        elif when == "during a save":
            patch.setattr(Checkpoint, "write", write_half)
        else:
            patch.setattr("cloud_agents.transport.mapped.reserve_space", no_space)
        lab.train()
    assert saved(lab) == ["step_2"]
    assert_calm(lab, lab.train(), calm)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_is_passed_over(lab, calm, caplog, damage):
    lab.train_until(6)
    path = lab.output / "checkpoints/checkpoint_step_6.pt"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content[:1000] if damage == "cut" else content)
    lab.add_agent()
    assert_calm(lab, lab.train(), calm)
    assert "Going back to the checkpoint before it" in caplog.text


def test_a_run_whose_database_is_lost_goes_on_from_its_folder(lab, calm, caplog):
    lost = []

    def lose_everything(job, compute):
        if job.params.version == 5 and not lost:
            lost.extend(lab.pool.documents.databases(lab.pool.name))
            for database in lost:
                lab.pool.documents.drop_database(database)
        return compute()

    lab.add_agent(meddle=lose_everything)
    assert_calm(lab, lab.train(tensor_store="couchdb", lease_seconds=2), calm)
    assert len(lost) >= 3


def test_a_standby_takes_over_the_run(lab, calm, caplog):
    caplog.set_level(logging.INFO)
    leader = lab.start()
    wait_until(lab.client.get_leader)
    standby = lab.start()
    wait_until(lambda: "Standing by" in caplog.text)

    def stop_the_leader(job, compute):
        if job.params.version == 3:
            leader.coordinator.stop()
            wait_until(leader.done)
        return compute()

    lab.add_agent(meddle=stop_the_leader)
    assert_calm(lab, standby.result(120), calm)
    assert isinstance(leader.exception(), StoppedError)


def test_rotation_keeps_the_newest_and_the_best(lab):
    def best_at_step_2(job, compute):
        result = compute()
        if job.job_type == "evaluation" and job.params.version == 2:
            return result.replace(outcome=result.outcome.replace(loss=0.0))
        return result

    lab.add_agent(meddle=best_at_step_2)
    summary = lab.train(
        max_steps=11, steps_per_epoch=100, save_steps=1, eval_steps=2, save_total_limit=2
    )
    assert saved(lab) == ["step_10", "step_11", "step_2"]
    assert CheckpointStore(lab.output).find("best").name == "checkpoint_step_2.pt"
    assert summary["best_step"] == 2


def test_checkpoints_come_by_the_minute_too(lab):
    lab.add_agent()
    lab.train(max_steps=3, save_minutes=1e-6)
    assert saved(lab) == ["step_1", "step_2", "step_3"]


def test_early_stopping_ends_a_run_that_no_longer_gains(lab, caplog):
    caplog.set_level("INFO", "cloud_agents")
    lab.add_agent()
    lab.settings |= {"eval_steps": 1, "early_stopping_patience": 2, "early_stopping_threshold": 100}
    summary = lab.train()
    assert lab.train() == summary
    assert "raise early_stopping_patience" in caplog.text
    assert (summary["steps"], summary["stopped_early"]) == (3, True)
    assert (lab.output / "model/model.safetensors").exists()


def test_the_tensors_of_a_long_run_level_off(lab, monkeypatch):
    monkeypatch.setattr("cloud_agents.training.areas.LEAST_BYTES", 2**26)
    chunks, seen = lab.chunks("couchdb"), []

    def count_areas(job, compute):
        seen.append([area for area in chunks.areas(lab.pool.name) if "-tensors-" in area])
        return compute()

    lab.add_agent(meddle=count_areas)
    lab.train(max_steps=16, jobs_per_step=1, tensor_store="couchdb")
    assert len({area for areas in seen for area in areas}) >= 8
    assert max(map(len, seen)) <= 3
