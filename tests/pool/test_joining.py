"""An agent takes all that it needs from the pool, and trusts none of it further than it must."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cloud_agents.agent.base_model import obtain_base
from cloud_agents.agent.heartbeat import ProgressCounter
from cloud_agents.agent.options import AgentOptions
from cloud_agents.engine import files
from cloud_agents.errors import BadResultError, CloudAgentsError
from cloud_agents.jobs import Base, BaseFiles, Recipe
from cloud_agents.pool.retry import RetryPolicy
from cloud_agents.transport.tensors import Tensors
from tests.support.lab import wait_until
from tests.support.samples import pretrained, save_model

pytestmark = pytest.mark.two_jobs


def test_two_runs_go_one_after_the_other_on_the_same_agents(lab, calm, invite, base_model, caplog):
    caplog.set_level("INFO")
    token, served = invite("ann"), []
    first = lab.start(run_name="first")
    wait_until(lab.client.get_leader)
    second = lab.start(output_dir="second", **pretrained(base_model, lora={"r": 2}))
    wait_until(lambda: "Waiting for the pool: first leads it" in caplog.text)

    def note(job, compute):
        served.append((job.agent, job.params.weights.length))
        return compute()

    agents = lab.add_agents(2, connection=token, meddle=note)
    assert first.result(120)["weights_sha256"] == calm["weights_sha256"]
    assert second.result(120)["steps"] == 8
    sizes = [size for _, size in served]
    assert len(set(sizes)) == 2
    assert sizes == sorted(sizes, reverse=True)
    assert {agent for agent, _ in served} <= {agent.id for agent in agents}


def test_a_local_model_comes_through_the_pool_and_a_wrong_copy_is_not_used(lab, invite, tmp_path):
    folder = save_model(tmp_path / "base", rms_norm_eps=1e-4)
    wrong = shutil.copytree(folder, tmp_path / "wrong")
    (wrong / "model.safetensors").write_bytes(b"not the same")
    lab.add_agent(connection=invite("ann"), options={"model_folders": (wrong,)})
    lab.train(**pretrained(folder, lora={"r": 2}, max_steps=1))
    received = files.cached_folder(files.folder_sha256(folder, False))
    for name in ("model.safetensors", "config.json"):
        assert (received / name).read_bytes() == (folder / name).read_bytes()


def test_a_base_model_that_the_store_loses_on_its_way_is_sent_again(
    lab, tmp_path, caplog, monkeypatch
):
    lost = []

    def lose_it(verb, blob):
        if blob.name.startswith("file-") and not lost:
            wait_until(lambda: "Any other agent would do too" in caplog.text)
            lost.append(lab.chunks().drop_area(blob.area))

    caplog.set_level("INFO")
    monkeypatch.setattr("cloud_agents.training.agent_monitor.LONG_LOAD_SECONDS", 0.5)
    lab.add_agent(before_chunk=lose_it)
    folder = save_model(tmp_path / "base", rms_norm_eps=1e-3)
    assert (
        lab.train(**pretrained(folder, lora={"r": 2}, max_steps=1, lease_seconds=2))["steps"] == 1
    )
    assert lost


@pytest.mark.parametrize(
    ("name", "fault"),
    [("../../escape", "not a model's file"), ("run.py", "not a model's"), ("config.json", "hash")],
)
def test_the_pool_cannot_choose_an_agents_files(lab, name, fault):
    tensors = Tensors(lab.chunks(), RetryPolicy())
    tensors.create_area("area")
    offered = BaseFiles(id="base", files={name: tensors.put("area", "a", np.ones(3, np.uint8))})
    recipe = Recipe(architecture={}, base=Base(sha256="0" * 64))
    with pytest.raises(BadResultError, match=fault):
        obtain_base(recipe, AgentOptions(), lambda _: offered, tensors, ProgressCounter())
    assert not files.cached_folder("0" * 64).exists()


def test_a_models_own_code_runs_only_where_the_agents_owner_allows_it(
    lab, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder = save_model(tmp_path / "base")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own.Own"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    )
    lab.add_agent("wary")
    run = lab.start(**pretrained(folder, trust_remote_code=True, max_steps=1))
    wait_until(lambda: "--trust-remote-code" in caplog.text)
    lab.add_agent("trusting", options={"trust_remote_code": True})
    run.result(120)
    assert lab.workers() == {"trusting"}


def test_a_token_is_read_from_a_flag_a_file_or_the_environment(lab, invite, command, monkeypatch):
    token = invite("ann").token()
    Path("saved on Windows").write_text(f"{token[:40]}\r\n{token[40:]}\r\n", "utf-16")
    for source in (token, "saved on Windows"):
        assert "-ann, an agent of" in command("doctor", "--only", "login", "--join", source).out
        monkeypatch.setenv("CLOUD_AGENTS_JOIN", source)
        assert "-ann, an agent of" in command("doctor", "--only", "login").out


def test_doctor_checks_everything_and_says_what_to_change(lab, invite, command, monkeypatch):
    token = invite("ann").token()
    ended = command("doctor", "--join", token)
    checks = [line[6:18].strip() for line in ended.out.splitlines()]
    assert checks == ["versions", "device", "disk", "login", "round trip", "bandwidth"]
    assert (ended.status, "Mbit/s up" in ended.out) == (0, True)

    command("revoke", "ann", *lab.command_line())
    full = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    ended = command("doctor", "--join", token)
    assert (ended.status, ended.out.count("FAIL")) == (1, 2)
    assert "Make room" in ended.out
    assert "ask for a new join token" in ended.out


@pytest.mark.parametrize(
    ("fault", "named"),
    [("no login", "needs a login"), ("wrong login", "refuses"), ("no bucket", "no bucket")],
)
def test_a_wrong_bucket_is_explained_before_the_run_starts(lab, bucket, monkeypatch, fault, named):
    if fault == "no login":
        # Should the check fail, the library must not go and ask a metadata address.
        monkeypatch.setattr("cloud_agents.transport.s3.S3Store", None)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    elif fault == "wrong login":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    with pytest.raises(CloudAgentsError, match=named):
        lab.train(tensor_store="s3://elsewhere" if fault == "no bucket" else bucket)
    assert not lab.output.exists()
