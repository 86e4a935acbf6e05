"""The path of a discrete GPU, on a stand-in for one. It gives what a CPU gives."""

import io
import json
import platform
import sys
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cloud_agents.agent.worker import Worker
from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.cli.entry import execute
from cloud_agents.engine import batch, devices, memory, nf4
from cloud_agents.engine.loading import Placement
from cloud_agents.engine.logits import LOGITS_AT_ONCE
from cloud_agents.engine.replica import IDLE_LEAVES
from cloud_agents.errors import JobFailedError
from cloud_agents.transport import staging, vectors
from tests.support import stand_in, stand_in_process, stand_in_streams
from tests.support.families import saved
from tests.support.lab import Lab, metrics, wait_until
from tests.support.samples import examples, pretrained, save_model, smallest_budget
from tests.support.stand_in_process import (
    DEVICE,
    device,
    end_agents,
    patches,
    read,
    replica_on,
    start_agent,
    take_refusals,
)

pytestmark = pytest.mark.full_stack
card, process = stand_in_process.FIXTURES

PREFIX = "Every row begins with these words. "
LORA = {"r": 4}
TRAINS = {"model_update", "gradient_computation", "evaluation"}
GRPO = {"objective": "grpo", "rewards": "regex:[a-z]", "max_new_tokens": 4, "batch_size": 1}
# Each has its settings, the kinds of job that it must have had, and its budget of error.
RUNS = {
    "full": ({"multi_token_prediction": True}, TRAINS, 1e-4),
    "lora": ({"lora": LORA, "gradient_checkpointing": True, "compression": "int8"}, TRAINS, 0.02),
    "bf16": ({"lora": LORA, "precision": "bf16", "compression": "fp16"}, TRAINS, 0.05),
    "local": (
        {"mode": "local", "local_steps": 2, "max_steps": 4, "compression": "int4"}
        | {"optimizer": "adamw", "learning_rate": 0.003, "local": {"optimizer": "muon"}},
        TRAINS,
        0.02,
    ),
    "labels": (
        {"labels": "auto"},
        TRAINS | {"generation"},
        1e-4,
    ),
    "dpo": ({"objective": "dpo", "data": "pairs.jsonl"}, TRAINS | {"reference"}, 1e-4),
    "grpo": (
        GRPO | {"data": "prompts.jsonl", "grpo": {"num_generations": 4, "beta": 0.1}},
        {"model_update", "gradient_computation", "generation", "reference"},
        1e-4,
    ),
    "distill": ({"objective": "distill", "distill": {"teacher": "teacher"}}, TRAINS, 1e-4),
    "on policy": (
        {"objective": "distill", "distill": {"teacher": "teacher", "on_policy": True}}
        | {"data": "prompts.jsonl", "max_new_tokens": 4},
        TRAINS | {"generation", "teacher"},
        1e-4,
    ),
}


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """A model with grouped keys, whose weights fill more than one bucket."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 2816, "num_key_value_heads": 2}
    return str(save_model(tmp_path_factory.mktemp("grouped"), **sizes))


@pytest.fixture
def run_settings(grouped, tmp_path):
    prompts = [{"prompt": f"{PREFIX}{n}?"} for n in range(20)]
    answers = [row | {"completion": "abc " * (1 + n % 5)} for n, row in enumerate(prompts)]
    pairs = [row | {"chosen": "a" * (1 + n), "rejected": "bb"} for n, row in enumerate(prompts)]
    for name, rows in {"prompts": prompts, "answers": answers, "pairs": pairs}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    steps = {"batch_size": 2, "gradient_accumulation_steps": 1, "jobs_per_step": 2, "max_steps": 2}
    rate = {"optimizer": "sgd", "learning_rate": 0.05, "lr_scheduler": "constant"}
    data = {"data": "answers.jsonl", "max_length": 96, "eval_fraction": 0.1}
    return pretrained(grouped, **steps, **rate, **data, precision="fp32")


def patch(target, name, value):
    patches.setattr(target, name, value)


def cut_small():
    """Have a tiny model's logits come in pieces."""
    patches.setitem(LOGITS_AT_ONCE, stand_in.NAME, 7 * 256)


def ended(lab, run):
    """Return how far the weights have moved, and the losses."""
    run.result(120)
    last = Checkpoint.read(CheckpointStore(lab.output).find("last")).weights
    first = run.coordinator.loaded.fingerprint.source.initial_weights().named
    losses = [line[key] for line in metrics(lab.output) for key in line if key.endswith("loss")]
    return torch.cat([(last[name] - first[name]).flatten() for name in first]), losses


@pytest.mark.parametrize("name", RUNS)
def test_an_agent_on_the_device_trains_as_one_on_a_cpu(card, lab, run_settings, couchdb_url, name):
    settings, kinds, budget = RUNS[name]
    if "distill" in settings:
        save_model(Path("teacher"), initializer_range=0.2)
    card.call(cut_small)
    card.call(start_agent, lab.connection)
    run = lab.start(**settings)
    (folder := Path("cpu").resolve()).mkdir()
    with closing(Lab(couchdb_url, folder, run_settings)) as other:
        other.add_agent()
        expected, expected_losses = ended(other, other.start(**settings))
    (moved, losses), summary = ended(lab, run), run.result()
    assert (moved - expected).norm() < budget * expected.norm()
    assert losses == pytest.approx(expected_losses, rel=budget, abs=1e-5)
    assert summary["bit_exact"], summary["bit_exact_reason"]
    assert {job["job_type"] for job in lab.jobs()} == kinds
    assert card.call(read, "pinned_copies") > 0
    assert "math" not in card.call(read, "attention_kernels")
    assert card.call(is_chosen_by_its_thread)


def is_chosen_by_its_thread():
    return stand_in.card.chosen_by is stand_in.card.thread


def printed_by(*words):
    stand_in.hand_over()
    with redirect_stdout(io.StringIO()) as printed:
        assert execute([*words, "--device", DEVICE]) == 0
    return printed.getvalue()


def test_a_run_is_replayed_measured_and_asked_on_the_device(card, lab, command):
    card.call(start_agent, lab.connection)
    summary = lab.train(mode="local", local_steps=1, max_steps=1, lora=LORA)
    card.call(end_agents)
    run, ask = f"output_dir={lab.output}", ["generate", "Why?", "max_new_tokens=3"]
    assert "The hashes agree" in card.call(printed_by, "audit", run, "--from", "0")
    measured = json.loads(card.call(printed_by, "evaluate", run, "--json"))
    assert measured["eval_loss"] == pytest.approx(summary["eval_loss"])
    assert card.call(printed_by, *ask, run) == command(*ask, run, "--device", "cpu").out


def leave_the_targets_on_the_host():
    counted = batch.Batch.counted
    patch(batch.Batch, "counted", lambda *given: tuple(each.cpu() for each in counted(*given)))


def read_the_gradient_where_it_is():
    patch(vectors, "to_host", lambda codes: (torch.from_numpy(code.numpy()) for code in codes))


def look_at_the_weights_while_sending():
    send = Worker.send

    def sending(worker, computed):
        worker.model.engine.weights.values.sum()
        return send(worker, computed)

    patch(Worker, "send", sending)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (leave_the_targets_on_the_host, "operands on two devices"),
        (read_the_gradient_where_it_is, "to numpy"),
        (look_at_the_weights_while_sending, "second thread"),
    ],
)
def test_a_planted_mistake_fails_the_run(card, lab, mistake, message):
    card.call(mistake)
    card.call(start_agent, lab.connection)
    with pytest.raises(JobFailedError, match=message):
        lab.train(eval_fraction=0)
    card.call(end_agents)
    card.call(take_refusals)


def there_and_back(left_out):
    """Return what is wrong with a round trip of three buckets, if that step does nothing."""
    owners = {"wait_stream": stand_in.Stream, "synchronize": stand_in.Event}
    if left_out:
        patch(owners.get(left_out, torch.Tensor), left_out, lambda *_: None)
    sent = np.arange(12, dtype=np.float32).reshape(3, 4)
    try:
        doubled = (2 * staging.to_device(values, device()) for values in sent)
        back = [values.tolist() for values in staging.to_host(doubled)]
    except RuntimeError:
        back = None
    return "\n".join([*take_refusals(), *([] if back == (2 * sent).tolist() else ["wrong"])])


@pytest.mark.parametrize(
    ("left_out", "fault"),
    [("wait_stream", "races"), ("synchronize", "wrong"), ("record_stream", "no record_stream")],
)
def test_a_copy_needs_each_of_its_waits(card, left_out, fault):
    assert card.call(there_and_back, None) == ""
    assert fault in card.call(there_and_back, left_out)


def streamed_and_resident(settings):
    """Return the gradients' bytes, and the device's peaks."""
    found = []
    for placement in (Placement(is_checkpointed=True, kept=0), Placement(is_checkpointed=True)):
        stand_in.reset()
        replica = replica_on(device(), settings, placement=placement)
        replica.weights.values.add_(0.01)
        replica.compute(examples([8, 7]), 1, 0, train=True)
        found.append((replica.gradients.values.cpu().numpy().tobytes(), stand_in.card.peak))
    return found


@pytest.fixture
def deep(run_settings):
    model = save_model(Path("deep"), num_hidden_layers=6, intermediate_size=1024)
    return run_settings | {"model_id": str(model), "lora": {"r": 2, "dropout": 0.1}}


@pytest.mark.parametrize("changes", [{}, {"quantization": "nf4"}], ids=["plain", "nf4"])
def test_a_streamed_base_takes_two_layers_of_the_device_and_changes_no_bit(card, deep, changes):
    (ours, our_peak), (theirs, their_peak) = card.call(streamed_and_resident, deep | changes)
    layer = sum(t.nbytes for key, t in load_file("deep/model.safetensors").items() if ".0." in key)
    assert ours == theirs
    assert their_peak - our_peak > 3.9 * layer * (nf4.BYTES / 4 if changes else 1)


@pytest.mark.parametrize("left_out", ["wait_stream", "synchronize"])
def test_a_layers_upload_needs_each_of_its_waits(card, left_out):
    assert card.call(uploaded, None) == ""
    assert "races" in card.call(uploaded, left_out)


def uploaded(left_out):
    if left_out:
        owner = stand_in.Stream if left_out == "wait_stream" else stand_in.Event
        patch(owner, left_out, lambda *_: None)
    with suppress(RuntimeError):
        staging.Upload(torch.ones(4).pin_memory(), device()).wait().sum()
    return "\n".join(take_refusals())


def smallest_on_the_device(settings):
    stand_in.hand_over()
    return smallest_budget(settings, device())


def test_an_agent_streams_on_the_device_to_keep_within_its_budget(card, lab, deep):
    settings = deep | {"max_steps": 1, "scores": "exact", "max_new_tokens": 2}
    budget = card.call(smallest_on_the_device, settings)
    card.call(start_agent, lab.connection, memory_gb=budget)
    assert lab.train(**settings)["bit_exact"]
    assert "so it streams" in wait_until(lambda: lab.client.get_agents()[0][0].advice, 20)
    allowed = card.call(read, "fraction") * card.call(read, "memory")
    assert allowed == pytest.approx(budget * 1e9 - memory.BARE["gpu"])


def peak_of_loading(model):
    replica = replica_on(device(), {"data": "answers.jsonl", "model_id": model}, trains=False)
    return stand_in.card.peak / (4 * len(replica.weights))


@pytest.mark.usefixtures("run_settings")
def test_the_device_never_holds_the_weights_twice(card, grouped):
    assert 1 <= card.call(peak_of_loading, grouped) < 1.1


def with_little_room(model, kernel):
    """Evaluate on a driver that lends memory without end, where half a micro-batch's fits."""
    patch(platform, "release", lambda: kernel)
    replica, rows = (
        replica_on(device(), {"data": "answers.jsonl", "model_id": model}),
        examples([90] * 4),
    )
    replica.compute(rows[:2], 2, 0, train=False)
    stand_in.card.memory = int(1.1 * stand_in.card.peak) + devices.HEADROOM
    before = stand_in.card.fraction
    with devices.keeping_torch_state(device()):
        inexact = replica.compute(rows, 4, 0, train=False).inexact
    return inexact, stand_in.card.fraction == before


@pytest.mark.usefixtures("run_settings")
@pytest.mark.parametrize("kernel", ["6.6.87.2-microsoft-standard-WSL2", "6.8.0-generic"])
def test_only_under_windows_driver_is_torch_held_to_the_free_memory(card, grouped, kernel):
    inexact, is_put_back = card.call(with_little_room, grouped, kernel)
    assert ("out of memory" in (inexact or ""), is_put_back) == ("WSL2" in kernel, True)


def leave_no_room_for_the_gradient():
    """The card claims to have more, as one does that others use too."""
    stand_in.card.fraction = 3e6 / stand_in.card.memory


def test_an_agent_that_could_not_load_the_model_holds_none_of_it(card, lab):
    card.call(leave_no_room_for_the_gradient)
    card.call(start_agent, lab.connection)
    lab.start()
    (agent,) = wait_until(lambda: [a for a in lab.client.get_agents()[0] if a.state == "unfit"])
    assert "out of memory" in agent.reason
    assert (card.call(read, "allocated"), card.call(read, "peak") > 2e6) == (0, True)


def advice_after_leaves(settings, is_fast):
    patches.setattr(stand_in_streams.Stream, "is_fast", is_fast)
    replica = replica_on(device(), settings)
    for _ in range(IDLE_LEAVES):
        replica.compute(examples([9]), 1, 0, train=True)
    return replica.advice


@pytest.mark.parametrize("is_fast", [True, False])
def test_only_a_gpu_that_waits_for_the_cpu_asks_for_larger_batches(card, run_settings, is_fast):
    advice = card.call(advice_after_leaves, run_settings, is_fast)
    assert ("larger batch_size" in (advice or "")) == is_fast


def with_packages(installed):
    for name in installed:
        patches.setitem(sys.modules, name, ModuleType(name))
    replica = replica_on(
        device(), {"data": "answers.jsonl", "model_id": "model", "tokenizer": "bytes"}
    )
    return replica.advice, replica.compute(examples([9]), 1, 0, train=True).inexact


@pytest.mark.usefixtures("run_settings")
def test_a_hybrid_model_on_a_gpu_names_the_packages_that_it_lacks(card, replica_of):
    saved(Path("model"), "mamba2")
    advice, inexact = card.call(with_packages, [])
    assert (advice.partition("pip install")[2].split()[1:], inexact) == (
        ["mamba-ssm", "causal-conv1d"],
        None,
    )
    advice, inexact = card.call(with_packages, ["mamba_ssm", "causal_conv1d"])
    assert (advice, "mamba-ssm" in inexact) == (None, True)
    assert replica_of(model_id="model", tokenizer="bytes").advice is None
    saved(Path("model"), "llama")
    assert card.call(with_packages, ["mamba_ssm"]) == (None, None)
