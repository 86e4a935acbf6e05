"""What the code decides on hardware that this machine may lack, given that hardware's answers."""

import gc
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, PreTrainedModel

from cloud_agents.engine import devices
from cloud_agents.engine.limits import Limits
from cloud_agents.engine.parallel.group import DeviceGroup
from cloud_agents.engine.replica import Replica
from cloud_agents.errors import ConfigError, DeviceLostError, JobFailedError, RankLostError
from cloud_agents.jobs import Recipe, Sampling
from cloud_agents.launch.ray_agents import loopback_environment
from tests.support.lab import wait_until
from tests.support.samples import SFT, examples, one_leaf, pretrained, save_model

pytestmark = pytest.mark.two_jobs

CUDA, MPS = torch.device("cuda:0"), torch.device("mps")
LACKS_OF_MEMORY = [
    "CUDA error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
]
FOUR_ROWS = examples([20] * 4)
GREEDY = Sampling(count=1, temperature=0, max_new_tokens=2, ends=[])
REQUESTS = {
    "training": one_leaf(FOUR_ROWS, 4),
    "evaluation": one_leaf(FOUR_ROWS, 4, "evaluation"),
    "generation": one_leaf(FOUR_ROWS, 4, "generation", sampling=GREEDY),
}


@pytest.fixture
def card(monkeypatch):
    def insert(capability, gigabytes=12):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(devices, "memory", lambda _: gigabytes * 1e9)

    return insert


def test_no_kernel_comes_from_the_hub(replica_of, base_model, monkeypatch):
    load, asked = PreTrainedModel.from_pretrained.__func__, []

    def noted(*arguments, **options):
        asked.append(options.get("use_kernels"))
        return load(*arguments, **options)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(noted))
    replica_of(model_id=base_model)
    assert asked and not any(asked) and None not in asked


def test_tf32_and_packages_of_kernels_are_in_the_profile(monkeypatch):
    monkeypatch.setattr(devices, "KERNEL_PACKAGES", ("numpy", "not-installed"))
    monkeypatch.setattr(torch.backends.cuda, "matmul", Mock(allow_tf32=True))
    named = [name in devices.libraries(device=CUDA) for name in ("numpy", "TF32", "not-installed")]
    assert named == [True, True, False]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU does compute")
def test_a_listed_gpu_that_cannot_compute_gets_one_message(monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ConfigError, match=r"(?s)cannot compute on cuda:0.*cu126.*agent_device=cpu"):
        devices.choose_device()
    assert "cannot compute" in command("doctor", "--only", "device").out
    assert command("doctor", "--only", "device", "agent_device=cpu").status == 0


@pytest.mark.parametrize(
    ("device", "capability", "family", "expected"),
    [
        (CUDA, (8, 6), "gemma2", "bf16"),
        (CUDA, (7, 5), "llama", "fp16"),
        (CUDA, (7, 5), "gemma3_text", "fp32"),
        (CUDA, (7, 5), "vaultgemma", "fp32"),
        (MPS, None, "gemma2", "bf16"),
    ],
)
def test_auto_takes_a_precision_that_does_not_overflow(card, device, capability, family, expected):
    card(capability)
    assert devices.choose_precision(Recipe(architecture={"model_type": family}), device) == expected


@pytest.mark.parametrize(
    ("outer", "text", "expected"),
    [("gemma3", "gemma3_text", "fp32"), ("llava", "gemma2", "fp32"), ("llava", "llama", "fp16")],
)
def test_a_multimodal_models_precision_follows_its_language_model(card, outer, text, expected):
    card((7, 5))
    architecture = AutoConfig.for_model(outer, text_config={"model_type": text}).to_dict()
    assert devices.choose_precision(Recipe(architecture=architecture), CUDA) == expected


def full_above(replica, tokens, text="CUDA out of memory."):
    """Have every pass of more tokens fail with this text."""

    def fail(_, given):
        if given[0].numel() > tokens:
            raise RuntimeError(text)

    return replica.network.model.get_input_embeddings().register_forward_pre_hook(fail)


@pytest.mark.parametrize("text", LACKS_OF_MEMORY)
def test_a_librarys_own_lack_of_memory_frees_the_cache_and_splits_the_micro_batch(
    replica_of, base_model, monkeypatch, text
):
    replica = replica_of(model_id=base_model)
    monkeypatch.setattr(devices, "release_memory", release := Mock())
    full_above(replica, 40, text)
    assert "out of memory" in replica.compute(FOUR_ROWS, 4, 0, train=True).inexact
    assert release.call_count == 2  # Gradient checkpointing is tried first.


def test_another_error_of_a_library_splits_nothing(replica_of, base_model):
    full_above(replica := replica_of(model_id=base_model), 40, "CUBLAS_STATUS_EXECUTION_FAILED")
    with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
        replica.compute(FOUR_ROWS, 4, 0, train=True)


def test_a_full_card_is_not_taken_for_a_broken_one(monkeypatch):
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError(LACKS_OF_MEMORY[0])))
    assert devices.fault_of(CUDA) is None


@pytest.mark.parametrize("full", REQUESTS)
def test_a_lack_of_memory_splits_only_the_kind_of_work_that_met_it(replica_of, base_model, full):
    replica, rows = replica_of(model_id=base_model), []
    with full_above(replica, 40):
        replica.perform(REQUESTS[full])
    embeddings = replica.network.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    for activity, request in REQUESTS.items():
        rows.clear()
        reason = replica.perform(request).outcome.inexact
        assert max(rows) == (2 if activity == full else 4)
        assert full in reason if activity == full else reason is None


def test_a_run_whose_answers_alone_were_split_is_not_exact(lab, base_model):
    def build(*arguments):
        replica = Replica.build(*arguments)
        replica.limits.max_sizes["generation"] = 1
        replica.begin_run = lambda: None
        return replica

    Path("prompts.jsonl").write_text("".join(f'{{"prompt": "{n}?"}}\n' for n in range(4)))
    lab.add_agent(build=build)
    grpo = {"objective": "grpo", "data": "prompts.jsonl", "rewards": "regex:[a-z]"}
    short = {"max_new_tokens": 2, "max_steps": 1, "eval_fraction": 0}
    summary = lab.train(**pretrained(base_model, **grpo, **short))
    assert "out of memory in generation" in summary["bit_exact_reason"]


@pytest.mark.parametrize("full", REQUESTS)
def test_a_group_starts_again_only_with_a_size_that_its_ranks_have_not_tried(full):
    answers = [[(None, {})], [], RuntimeError(LACKS_OF_MEMORY[1])]
    group = DeviceGroup(Mock(**{"call.side_effect": answers}), Mock(loss=SFT), limits := Limits())
    with pytest.raises(RuntimeError if full == "generation" else RankLostError):
        group.perform(REQUESTS[full])
    assert limits.max_sizes == ({} if full == "generation" else {full: 2})


def test_an_overflow_in_fp16_is_blamed_on_the_precision(lab):
    path = save_model(Path("loud")) / "model.safetensors"
    save_file({name: 1e4 * weight for name, weight in load_file(path).items()}, path)
    lab.add_agent()
    with pytest.raises(JobFailedError, match="precision: bf16"):
        lab.train(**pretrained("loud", precision="fp16"))


@pytest.mark.parametrize(("lora", "is_exact"), [(None, False), (True, True)])
def test_on_apple_silicon_a_run_is_exact_only_with_frozen_embeddings(
    replica_of, base_model, lora, is_exact
):
    network = replica_of(model_id=base_model, lora=lora).network
    assert (Limits.for_network(network, MPS).inexact(MPS) is None) == is_exact


def test_a_poisoned_device_ends_its_agent_and_uses_up_no_try(lab, calm, monkeypatch):
    def poisoned(*arguments):
        replica = Replica.build(*arguments)
        replica.perform = lambda *_: torch.ones(2).view(3)
        return replica

    monkeypatch.setattr(devices, "fault_of", lambda _: None if fresh else "an illegal access")
    fresh, run = True, lab.start()
    for _ in range(4):
        fresh = True
        agent, fresh = lab.add_agent(build=poisoned), False
        assert isinstance(wait_until(lambda agent=agent: agent.halt.reason), DeviceLostError)
        agent.leave()
    fresh = True
    lab.add_agent()
    assert run.result(120)["weights_sha256"] == calm["weights_sha256"]
    assert not [job for job in lab.jobs() if job["status"] == "failed"]


def test_the_last_runs_model_is_freed_before_the_next_is_built(lab):
    models, left = [], []

    def build(*arguments):
        left.extend(model() for model in models)
        replica = Replica.build(*arguments)
        models.append(weakref.ref(replica.network.model))
        return replica

    lab.add_agent(build=build)
    gc.disable()
    try:
        for seed in (1, 2):
            lab.train(seed=seed, max_steps=1, output_dir=f"run{seed}")
    finally:
        gc.enable()
    assert left == [None]


def test_audits_of_a_lone_gpu_are_skipped_with_one_word(lab, calm, caplog, monkeypatch):
    def on_a_gpu(*arguments):
        replica = Replica.build(*arguments)
        replica.profile = replica.profile.replace(hardware="cuda RTX")
        monkeypatch.setattr(Replica, "build", None)  # The coordinator is to build none.
        return replica

    lab.add_agent(build=on_a_gpu)
    assert lab.train(audit_fraction=1)["weights_sha256"] == calm["weights_sha256"]
    assert caplog.text.count("Audits are skipped") == 1


def test_advice_that_two_agents_give_reaches_the_user_of_train_once(lab, caplog, monkeypatch):
    monkeypatch.setattr(Replica, "advice", "pip install faster")
    lab.add_agents(2, meddle=lab.until_all_have_worked(2))
    lab.train(max_steps=2)
    shown = [each for each in caplog.records if each.name.endswith("agent_monitor")]
    assert sum("pip install faster" in each.message for each in shown) == 1


def test_on_windows_too_ray_gets_a_private_home(tmp_path):
    assert loopback_environment(tmp_path)["USERPROFILE"] == str(tmp_path)
