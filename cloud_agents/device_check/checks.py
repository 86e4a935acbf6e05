"""The rows of the table. Each tries one thing, and says what it measured."""

import math
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig

from cloud_agents.checkpoints.journal import LEDGER, read_journal
from cloud_agents.config import Lora
from cloud_agents.device_check.families import FAMILIES, export_gaps, save_random
from cloud_agents.device_check.plain import plain_loop
from cloud_agents.device_check.trials import PREFIX, SMALL, Trial, Trials
from cloud_agents.engine import devices, memory
from cloud_agents.engine.loading import Placement
from cloud_agents.engine.replica import Replica
from cloud_agents.jobs import Pass, Precision
from cloud_agents.objectives.sft import NextToken
from cloud_agents.reporting.fit import fit
from cloud_agents.system.units import size
from cloud_agents.training.loading import LoadedRun, load_model
from cloud_agents.transport.staging import is_discrete

# How far the weights may end from a plain fp32 loop's, as a share of how far they moved.
BUDGETS = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.02}
BILLION = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
BILLION |= {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
EIGHT_BILLION = BILLION | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
EIGHT_BILLION |= {"tie_word_embeddings": False}
TIMED_STEPS = 8
STREAMED = Placement(is_checkpointed=True, kept=0, tokens=512)


class Finding(NamedTuple):
    """Speed and memory depend on the machine, so they are only `measured`."""

    result: Literal["ok", "FAIL", "skipped", "measured"]
    text: str


def against_a_plain_loop(name: str, trials: Trials, **changes: Any) -> Finding:
    if changes.get("quantization") and not find_spec("bitsandbytes"):
        return Finding("skipped", "bitsandbytes is not installed")
    return _near_a_plain_loop(trials, trials.run(name, **changes) if changes else trials.calm)


def fused_attention(trials: Trials) -> Finding:
    """Forbid the kernel that keeps all scores, with a shared prefix and grouped keys."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        runs = [trials.run(f"fused-{each}", precision=each) for each in ("fp32", "fp16")]
    return _near_a_plain_loop(trials, runs[-1])


def two_agents(trials: Trials) -> Finding:
    return _same(trials.run("two", agents=2), trials.calm)


def shared_step(name: str, trials: Trials, **changes: Any) -> Finding:
    """Have three agents add up the nodes of a step of seven leaves, and one agent all of it."""
    changes |= {"global_batch_size": 7, "batch_size": 1}
    return _same(*(trials.run(f"{name}-{agents}", agents, **changes) for agents in (3, 1)))


def family(name: str, trials: Trials) -> Finding:
    """Train LoRA on a tiny model of the family, let it answer, and load its export."""
    base = save_random(AutoConfig.for_model(name, **FAMILIES[name]), trials.folder / name)
    settings: dict[str, Any] = {"model_id": base, "tokenizer": "bytes", "lora": {}, "max_steps": 2}
    settings |= {"learning_rate": 0.5, "router_aux_loss_coef": 0, "global_batch_size": 4}
    settings |= {"scores": "exact", "eval_fraction": 0.03, "max_new_tokens": 4}
    trial = trials.run(name, **settings)
    settings["precision"] = precision = _own_precision(trials, trial)
    one = trial if precision == "fp32" else trials.run(f"{name}-1", **settings)
    two = trials.run(f"{name}-2", 2, **settings)
    gaps = export_gaps(base, trial.config.output_dir)
    text = f"the export's logits are within {gaps.from_peft:.0e} of PEFT's"
    findings = _near_a_plain_loop(trials, trial), _same(two, one)
    is_right = gaps.is_right and all(each.result != "FAIL" for each in findings)
    return Finding("ok" if is_right else "FAIL", "; ".join([*(f.text for f in findings), text]))


def streaming(name: str, trials: Trials, **changes: Any) -> Finding:
    """Stream many more layers than there are buffers, with dropout, in the device's precision."""
    if changes.get("quantization") and not find_spec("bitsandbytes"):
        return Finding("skipped", "bitsandbytes is not installed")

    def build(*arguments: Any) -> Replica:
        recipe, base, device, threads, loss, _ = arguments
        return Replica.build(recipe, base, device, threads, loss, STREAMED)

    changes |= {"model_id": trials.model(name, SMALL | {"num_hidden_layers": 8}, torch.float32)}
    changes |= {"lora": {"dropout": 0.1}, "precision": "auto", "max_steps": 3}
    streamed = trials.run(f"{name}-streamed", build=build, **changes)
    return _same(streamed, trials.run(f"{name}-resident", **changes))


def kill_and_resume(trials: Trials) -> Finding:
    """Kill the agent in mid-run, stop the coordinator, and resume with another agent."""
    longer: dict[str, Any] = {"max_steps": 40}
    with trials.started("killed", **longer) as trial, trials.agent_process(trial):
        trial.wait_until(trial.steps)
    if trial.ending.exception() is None:
        return Finding("FAIL", "the run was over before its agent could be killed")
    return _same(trials.run("killed", **longer), trials.run("unbroken", **longer))


def preferences(trials: Trials) -> Finding:
    pairs = [
        {"prompt": f"{PREFIX}{n}?", "chosen": "a" * (1 + n), "rejected": "bb"} for n in range(24)
    ]
    return _learns(trials, "dpo", "reward_margin", data=trials.rows("pairs", pairs))


def reinforcement(trials: Trials) -> Finding:
    settings = {
        "rewards": "regex:[a-z]",
        "max_new_tokens": 4,
        "optimizer": "adamw",
        "batch_size": 8,
    }
    return _learns(trials, "grpo", "reward", learning_rate=0.003, **settings)


def distillation(trials: Trials, *, on_policy: bool) -> Finding:
    """Have one agent and two learn from a teacher in NF4."""
    teacher = trials.model(f"teacher-{on_policy}", SMALL | {"num_hidden_layers": 3}, torch.float32)
    own = {"teacher": teacher, "teacher_quantization": "nf4", "on_policy": on_policy}
    settings: dict[str, Any] = {"objective": "distill", "distill": own, "max_new_tokens": 4}
    one, two = (trials.run(f"distill-{on_policy}-{n}", n, **settings, max_steps=3) for n in (1, 2))
    return _same(two, one)


def classifier(trials: Trials) -> Finding:
    """Have one agent and two learn labels and choose among them."""
    labels = ["no", "not yet", "yes"]
    rows = [{"text": "abc"[n % 3] * 9 + f" {n}", "label": labels[n % 3]} for n in range(96)]
    settings: dict[str, Any] = {"data": trials.rows("labelled", rows), "labels": labels}
    settings |= {"eval_fraction": 0.25, "max_steps": 80, "optimizer": "adamw"}
    one, two = (trials.run(f"labels-{n}", n, learning_rate=0.003, **settings) for n in (1, 2))
    same, accuracy = _same(two, one), one.summary["scores"]["accuracy"]
    is_right = accuracy > 0.9 and one.summary["scores"] == two.summary["scores"]
    return Finding(same.result if is_right else "FAIL", f"accuracy {accuracy:.2f}; {same.text}")


def _learns(trials: Trials, objective: str, metric: str, **changes: Any) -> Finding:
    """Check that the metric rises, and that one agent and two give the same bits."""
    one, two = (trials.run(f"{objective}-{n}", n, objective=objective, **changes) for n in (1, 2))
    first, *_, last = (line[metric] for line in one.steps())
    same = _same(two, one)
    return Finding(
        same.result if last > first else "FAIL", f"{metric} {first:.2f} to {last:.2f}; {same.text}"
    )


def out_of_memory(trials: Trials) -> Finding:
    """Have every pass of more than two rows ask the device for more than it has."""

    def be_greedy(_: Any, given: tuple[Tensor, ...]) -> None:
        if given[0].numel() > trials.small["max_length"]:
            torch.empty(2**50, dtype=torch.uint8, device=trials.device)

    def build(*arguments: Any) -> Replica:
        replica = Replica.build(*arguments)
        replica.network.model.get_input_embeddings().register_forward_pre_hook(be_greedy)
        return replica

    trial = trials.run("greedy", build=build)
    if "out of memory" not in (trial.summary["bit_exact_reason"] or ""):
        return Finding("FAIL", "the run does not say that it split its micro-batches")
    return _near_a_plain_loop(trials, trial)


def speed_and_memory(
    name: str, trials: Trials, sizes: dict[str, Any] = BILLION, **changes: Any
) -> Finding:
    """Train LoRA on steps of 8 rows with one agent. On a CPU the model is tiny."""
    device = trials.device
    sizes, length = (SMALL, 128) if device.type == "cpu" else (sizes, 512)
    precision = _own_precision(trials, trials.calm)
    settings = {
        "model_id": trials.model("timed", sizes, devices.DTYPES[precision]),
        "data": trials.rows("long", [{"text": f"{n} " * length} for n in range(512)]),
        "lora": {},
        "precision": precision,
        "learning_rate": 1e-4,
        "max_length": length,
        "optimizer": "adamw",
        "max_steps": 10**4,
        "keep_epochs": 1,
    }
    free = memory.free(device)
    with trials.started(name, **settings | changes) as trial, trials.agent_process(trial):
        trial.wait_until(lambda: len(trial.steps()) > TIMED_STEPS)
        peak = free - memory.free(device)  # A GPU's allocator keeps all that it has needed.
    lines, run = trial.steps(), _loaded(trial)
    ours = sum(line["tokens"] for line in lines[1:]) / (lines[-1]["elapsed"] - lines[0]["elapsed"])
    plain, rows = _plain_speed(trial, device)
    if not is_discrete(device):
        jobs = read_journal(trial.config.output_dir / LEDGER)
        peak = max(line["memory"]["agent"] for line in jobs)
    estimate = fit(trial.config, run.fingerprint.source, run.tokenizer, length, device).needed
    return Finding(
        "measured",
        f"{ours:,.0f} tokens/s in {precision}, {ours / plain:.2f} of a plain loop's that takes "
        f"{rows} of {trial.config.global_batch} rows at once; "
        f"the agent's peak is {size(peak)}, and its estimate {size(estimate)}",
    )


def streaming_speed(trials: Trials) -> Finding:
    """Time passes with all layers streamed, and with none. On a GPU the model has 1B weights."""
    device = trials.device
    sizes = (SMALL if device.type == "cpu" else BILLION) | {"tie_word_embeddings": False}
    precision = _own_precision(trials, trials.calm)
    model = trials.model("streamed", sizes, devices.DTYPES[precision])
    changes = {"model_id": model, "lora": Lora(), "precision": precision}
    source, lengths = load_model(trials.calm.config.model_copy(update=changes)).source, (512, 2048)

    def speeds(placement: Placement) -> list[float]:
        devices.release_memory()
        replica, found = source.replica(device, 1, NextToken(), placement), []
        for length in lengths:
            request = memory.request_of(
                Pass(kind="gradient_computation", examples=1, rows=1, length=length)
            )
            seconds = timeit.repeat(partial(replica.perform, request), number=1, repeat=TIMED_STEPS)
            found.append(length / min(seconds))
        return found

    with devices.keeping_torch_state(device):
        both = zip(lengths, speeds(STREAMED), speeds(STREAMED._replace(kept=None)), strict=True)
    parts = (f"{ours:,.0f} tokens/s at {n}, {ours / own:.2f} of resident" for n, ours, own in both)
    return Finding("measured", f"in {precision}: {'; '.join(parts)}")


def _plain_speed(trial: Trial, device: torch.device) -> tuple[float, int]:
    """Return a plain loop's tokens a second, and its rows at once: all, where they fit."""
    rows, run = trial.config.global_batch, _loaded(trial)
    while True:
        devices.release_memory()
        try:
            return plain_loop(trial.config, run, device, TIMED_STEPS, rows).tokens_per_second, rows
        except torch.OutOfMemoryError:
            if not (rows := rows // 2):
                raise


def _own_precision(trials: Trials, trial: Trial) -> Precision:
    recipe = _loaded(trial).fingerprint.source.recipe
    return devices.choose_precision(recipe.replace(precision="auto"), trials.device)


def _loaded(trial: Trial) -> LoadedRun:
    assert trial.coordinator.loaded
    return trial.coordinator.loaded


def _near_a_plain_loop(trials: Trials, trial: Trial) -> Finding:
    in_fp32 = trial.config.model_copy(update={"precision": "fp32"})
    plain = plain_loop(
        in_fp32, _loaded(trial), trials.device, trial.summary["steps"], in_fp32.global_batch
    )
    apart = _distance(trial.weights, plain.last) / _distance(plain.first, plain.last)
    budget = BUDGETS[trial.config.precision]
    text = f"{apart:.1e} of the weights' movement from a plain loop's (limit {budget:g})"
    return Finding("ok" if apart <= budget else "FAIL", text)


def _distance(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> float:
    return math.hypot(*(float(torch.dist(ours[name], theirs[name])) for name in theirs))


def _same(trial: Trial, calm: Trial) -> Finding:
    if not calm.summary["bit_exact"]:
        return Finding("skipped", calm.summary["bit_exact_reason"])
    ours, theirs = (each.summary["weights_sha256"][:12] for each in (trial, calm))
    return Finding("ok" if ours == theirs else "FAIL", f"{ours}, and one calm agent {theirs}")


CHECKS: dict[str, Callable[[Trials], Finding]] = {
    "fp32": partial(against_a_plain_loop, "fp32"),
    "two-agents": two_agents,
    "shared-step": partial(shared_step, "shared"),
    "int8": partial(shared_step, "int8", compression="int8"),
    "kill-and-resume": kill_and_resume,
    "bf16": partial(against_a_plain_loop, "bf16", precision="bf16"),
    "fp16": partial(against_a_plain_loop, "fp16", precision="fp16"),
    "lora": partial(against_a_plain_loop, "lora", lora={}),
    "nf4": partial(against_a_plain_loop, "nf4", lora={}, quantization="nf4"),
    "checkpointing": partial(against_a_plain_loop, "checkpointing", gradient_checkpointing=True),
    "streaming": partial(streaming, "deep"),
    "streaming-nf4": partial(streaming, "deep-nf4", quantization="nf4"),
    "fused-attention": fused_attention,
    "dpo": preferences,
    "grpo": reinforcement,
    "distill": partial(distillation, on_policy=False),
    "distill-on-policy": partial(distillation, on_policy=True),
    "labels": classifier,
    "out-of-memory": out_of_memory,
    **{name: partial(family, name) for name in FAMILIES},
    "speed-and-memory": partial(speed_and_memory, "timed"),
    "whole-batch-speed": partial(speed_and_memory, "whole", batch_size=8, global_batch_size=8),
    "speed-in-3-gb": partial(speed_and_memory, "budget", agent_memory_gb=3),
    "streaming-speed": streaming_speed,
}
# These take minutes, and 22 GB of disk.
_in_nf4 = partial(speed_and_memory, sizes=EIGHT_BILLION, quantization="nf4")
ON_REQUEST: dict[str, Callable[[Trials], Finding]] = {
    "8b": partial(_in_nf4, "8b"),
    "8b-in-5-gb": partial(_in_nf4, "8b-budget", agent_memory_gb=5),
}
