"""An agent's budget: what it streams, what it says, and what is refused before a download."""

import json
import re
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig

from cloud_agents.agent.agent import Agent
from cloud_agents.agent.options import AgentOptions
from cloud_agents.config import load_settings
from cloud_agents.data import load_tokenizer
from cloud_agents.engine import memory
from cloud_agents.engine.frozen.cache import cached_files
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.engine.placement import Budget, budget_for
from cloud_agents.errors import ConfigError
from cloud_agents.reporting.fit import fit
from cloud_agents.system import machine
from cloud_agents.training.loading import describe_model, load_run
from cloud_agents.training.memory import budget_of_an_agent, planner_for, planners_for
from cloud_agents.training.workload import workload_of
from tests.support.lab import wait_until
from tests.support.samples import pretrained, save_model, smallest_budget

pytestmark = pytest.mark.two_jobs

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
RECIPE = Path(__file__).parents[2] / "config/streaming.yaml"
LLAMA = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 256}
QWEN_32B = {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 27648}
QWEN_32B |= {"num_attention_heads": 40, "num_key_value_heads": 8, "vocab_size": 152064}
IN_NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
PAIRS = [{"prompt": f"{n}?", "chosen": "a" * (1 + n), "rejected": "bb"} for n in range(20)]
OBJECTIVES = {
    "sft": {"quantization": "nf4"},
    "dpo": {"objective": "dpo", "data": "pairs.jsonl"},
    "grpo": {"objective": "grpo", "rewards": "regex:[a-z]", "max_new_tokens": 3}
    | {"grpo": {"num_generations": 4, "beta": 0.1}, "eval_fraction": 0},
}


@pytest.fixture
def settings(run_settings, tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUD_AGENTS_CACHE", str(tmp_path / "cache"))
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    base = save_model(Path("deep"), num_hidden_layers=5, intermediate_size=256)
    return run_settings | pretrained(base, lora={"r": 4, "dropout": 0.1}, max_steps=2)


@pytest.fixture
def on_the_hub(monkeypatch):
    """Puts a model's config there. Asking for its weights fails the test."""

    def download(_, *, allow_patterns, **__):
        if any("model*" in pattern for pattern in allow_patterns):
            pytest.fail("it asked for the weights")
        return Path("snapshot").resolve()

    monkeypatch.setattr("cloud_agents.engine.files.snapshot_download", download)
    monkeypatch.setattr("cloud_agents.system.hub.fetch", lambda _, __, get: get(False))
    return lambda kind, **sizes: AutoConfig.for_model(kind, **sizes).save_pretrained("snapshot")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_streaming_and_resident_agents_give_one_hash_alone_and_mixed(
    lab, settings, objective, caplog
):
    settings |= OBJECTIVES[objective]
    small, summaries = {"memory_gb": smallest_budget(settings, CPU)}, []
    for name, options in {"resident": {}, "streaming": small}.items():
        agent = lab.add_agent(name, options=options)
        summaries.append(lab.train(**settings | {"output_dir": name}))
        agent.leave()
    said = [each for each in caplog.messages if each.startswith("The model does not fit")]
    assert len(said) == 1 and re.search(r"streams .* [\d,]+ tokens a second", said[0])

    meddle = lab.until_all_have_worked(2, "gradient_computation")
    lab.add_agent("large", meddle=meddle)
    lab.add_agent("small", meddle=meddle, options=small)
    summaries.append(lab.train(**settings))
    assert len({each["weights_sha256"] for each in summaries}) == 1
    assert all(each["bit_exact"] for each in summaries)


def test_with_only_its_adapter_a_run_is_finished_and_is_asked_and_measured_streamed(
    lab, settings, command, caplog
):
    lab.add_agent()
    lab.train(**settings | {"max_steps": 1})  # Its model must not pass for the longer run's.
    summary = lab.train(**(settings := settings | {"merge_adapter": False}))
    assert (lab.output / "adapter").is_dir() and not (lab.output / "model").exists()
    assert lab.train(**settings) == summary
    run = f"output_dir={lab.output}"
    for words in (["generate", "7?", "max_new_tokens=3", run], ["evaluate", "--json", run]):
        resident, refused = command(*words), command(*words, "agent_memory_gb=0.01")
        assert (refused.status, "the run needs" in refused.err) == (2, True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(memory, "free", lambda _: 1)
            streamed = command(*words)
        assert streamed.out == resident.out and "so it streams" in caplog.text
        caplog.clear()


def planned(settings, gb):
    config, source, _ = describe_model(load_settings(settings))
    return planner_for(config, source, workload_of(config, source, 256), Budget(CPU, gb))


def test_a_smaller_budget_first_adds_checkpointing_and_then_keeps_fewer_layers(run_settings):
    AutoConfig.for_model("llama", **LLAMA).save_pretrained("base")
    settings = run_settings | pretrained("base", lora=True, tokenizer="bytes", batch_size=1)
    budget, kept = 4e9, []
    for _ in range(4):
        planner = planned(settings, budget / 1e9)
        assert planner.estimate.fits and budget_for(planner.estimate.needed) <= budget
        budget = budget_for(planner.estimate.needed) - 1e6
        kept.append(planner.placement()[:2])
    # There is a head, 8 blocks and a table. The last blocks to stream need their own room twice.
    assert kept == [(False, None), (True, None), (True, 9), (True, 6)]


def test_a_teacher_beside_its_student_streams_first_and_both_fit_the_budget(run_settings):
    AutoConfig.for_model("llama", **LLAMA).save_pretrained("base")
    load_tokenizer("bytes").save_pretrained("base")
    own = {"objective": "distill", "distill": {"teacher": "base", "on_policy": True}}
    settings = run_settings | pretrained("base", lora=True, batch_size=1, max_new_tokens=8) | own
    config, source, _ = describe_model(load_settings(settings))
    plan_in = partial(planners_for, config, source, workload_of(config, source, 64))
    student, teacher = plan_in(Budget(CPU, 9))
    assert (student.placement().kept, teacher.placement().kept) == (None, None)
    assert teacher.estimate.needed > 4 * (source.frozen_weights + source.teacher.frozen_weights)
    less = budget_for(teacher.estimate.needed - 2 * source.teacher.frozen_weights) / 1e9
    student, teacher = plan_in(Budget(CPU, less))
    assert student.placement().kept is None and 0 < teacher.placement().kept < 8
    assert budget_for(teacher.estimate.needed) <= less * 1e9


def test_more_layers_raise_the_smallest_budget_only_by_adapters_and_kept_inputs(run_settings):
    settings = run_settings | pretrained("base", lora={"r": 1}, tokenizer="bytes", batch_size=1)
    needed = []
    for layers in (4, 16):
        AutoConfig.for_model("llama", **LLAMA | {"num_hidden_layers": layers}).save_pretrained(
            "base"
        )
        needed.append(planned(settings | {"max_length": 256}, 0.01).estimate.needed)
    adapter, inputs = 4 * (8 * 1024 + 3 * 3840), 4 * 256 * 1024
    assert 12 * inputs < needed[1] - needed[0] < 12 * (6 * adapter + 1.25 * inputs)


def test_agents_that_are_launched_on_one_device_share_what_is_free(monkeypatch):
    monkeypatch.setattr(memory, "free", lambda _: 8e9)
    runs = (load_settings({"agents": 2, "agent_memory_gb": gb}) for gb in (None, 3, 5))
    assert [budget_of_an_agent(config, CPU).size for config in runs] == [4e9, 3e9, 4e9]


def test_the_recipe_streams_32b_on_a_card_of_12_gb(on_the_hub, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (11e9, 12e9))
    monkeypatch.setattr("cloud_agents.reporting.fit._streaming", lambda *_: "streams")
    on_the_hub("qwen2", **QWEN_32B, quantization_config=IN_NF4, dtype="bfloat16")
    model = describe_model(load_settings(RECIPE, ["tokenizer=bytes"]))
    found = fit(*model, model.config.max_length, CUDA)
    assert found.fits and found.text.endswith("it streams")
    assert [round(each / 1e9) for each in found.disk] == [19, 19]
    assert model.config.exports == ["adapter"]


@pytest.fixture
def from_the_hub(on_the_hub, rows):
    on_the_hub("llama", **LLAMA)
    return [f"data={rows}", "model_id=me/model", "tokenizer=bytes", "lora=true", "batch_size=1"]


def test_a_dry_run_and_doctor_tell_of_streaming_and_download_no_weights(from_the_hub, command):
    words = [*from_the_hub, "agent_memory_gb=0.8", "max_length=64"]
    for ended in (
        command("train", "--dry-run", *words),
        command("doctor", "--only=memory", *words),
    ):
        assert ended.status == 0
        assert re.search(r"it streams .* Transfers hide from [\d,]+ tokens", ended.out)
        assert "413 MB to download and 413 MB for the layer cache" in ended.out
    assert ": resident" in command("train", "--dry-run", *from_the_hub).out


@pytest.mark.parametrize(
    ("budget", "disk", "said"),
    [(0.5, 10**12, "even with its base streamed"), (0.8, 7e8, "needs 826 MB on the disk")],
)
def test_too_little_room_is_refused_before_the_download(
    from_the_hub, command, monkeypatch, budget, disk, said
):
    monkeypatch.setattr(machine, "free_disk", lambda _: disk)
    monkeypatch.setattr("cloud_agents.launch.services.Services.launch", lambda _: None)
    ended = command("train", *from_the_hub, f"agent_memory_gb={budget}", "embedded_database=sqlite")
    assert ended.status and said in ended.err


@pytest.mark.parametrize(("budget", "said"), [(0.1, "--memory-gb allows 0.1"), (None, "the disk")])
def test_an_agent_without_room_stays_out_and_fetches_nothing(
    lab, settings, monkeypatch, budget, said
):
    monkeypatch.setattr("cloud_agents.agent.agent.obtain_base", lambda *_: 1 / 0)
    lab.start(**settings)
    wait_until(lab.client.get_leader)
    monkeypatch.setattr(machine, "free_disk", lambda _: 1000)
    lab.add_agent(options={"memory_gb": budget})
    (agent,) = wait_until(lambda: [a for a in lab.client.get_agents()[0] if a.state == "unfit"])
    assert said in agent.reason and not list(cached_files())


def test_before_a_download_the_coordinator_leaves_the_gpu_alone(on_the_hub, rows, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=12e9))
    on_the_hub("llama", **LLAMA)
    settings = {"data": rows, "model_id": "me/model", "tokenizer": "bytes", "lora": True}
    with pytest.raises(ConfigError, match="even with its base streamed"):
        load_run(load_settings(settings | {"agent_memory_gb": 0.7}), alone=True)


def test_a_budget_is_refused_for_a_group_of_devices(lab):
    with pytest.raises(ConfigError, match="one agent for each device"):
        Agent(lab.pool, AgentOptions(memory_gb=4, group=GroupOptions(2, "ddp")))
    with pytest.raises(ConfigError, match="agents of one device"):
        load_settings({"agent_memory_gb": 4, "agent_devices": 2})
