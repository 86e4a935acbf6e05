"""Every causal and image-text model type of the installed transformers, tiny and random.

Each is trained for two steps with LoRA, plain and over NF4, and its export is compared with PEFT's.
Its gradient must have the same bits when its base is streamed.
It prints a line for each type. It exits 1 if one is wrong, or fails after its weights were read.
"""

import argparse
import io
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from tiny_configs import tiny_configs
from transformers.models.auto import modeling_auto

from cloud_agents.config import Settings
from cloud_agents.device_check.families import (
    TOKENS,
    export_gaps,
    plain_base,
    save_random,
)
from cloud_agents.device_check.trials import Trial, Trials
from cloud_agents.engine import nf4
from cloud_agents.engine.architecture import auto_class, whole_class
from cloud_agents.engine.loading import RESIDENT, Placement
from cloud_agents.engine.loss import Loss, Recorder
from cloud_agents.engine.network import CPU
from cloud_agents.engine.packing import can_pack
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Sampling
from cloud_agents.objectives.sft import NextToken
from cloud_agents.training.loading import describe_model
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow

TYPES = sorted(
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)
MOST_WEIGHTS, SECONDS = 60e6, 300
ROWS = ["Every row begins so, and then it goes on.", "Every row begins so.", "Short.", "A fourth!"]
RUN = {"tokenizer": "bytes", "lora": {"r": 4}, "max_length": 48, "max_steps": 2}
RUN |= {"global_batch_size": 4, "optimizer": "adamw", "learning_rate": 0.01, "export_dtype": "fp32"}


def in_a_line(error: BaseException) -> str:
    return " ".join(f"{error}".split())[:200]


def trainable_config(model_type: str) -> tuple[Any, str | None]:
    """Return a tiny config that transformers trains on text, or else any, and why it does not."""
    first: tuple[Any, str | None] | None = None
    for config in tiny_configs(model_type):
        try:
            with torch.device("meta"):
                if whole_class(config).from_config(config).num_parameters() > MOST_WEIGHTS:
                    raise ValueError("it cannot be made tiny")
            model = whole_class(config).from_config(config, dtype=torch.float32).train()
            inputs = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
            model(**inputs, use_cache=False).logits.sum().backward()
            return config, None
        except Exception as error:
            first = first or (config, in_a_line(error))
    return first or (None, "it cannot be made tiny")


@torch.no_grad()
def plain_loss(model: Any, rows: list[Any]) -> float:
    """Return transformers' mean loss on each row alone. Its first half cannot see the second."""
    losses = []
    for row in rows:
        tokens, half = torch.tensor(row.tokens).long()[None], len(row.tokens) // 2
        first, whole = (
            model(input_ids=each, use_cache=False).logits[0] for each in (tokens[:, :half], tokens)
        )
        logits = torch.cat([first, whole[half:-1]])
        each = torch.nn.functional.cross_entropy(logits, tokens[0, 1:], reduction="none")
        losses += each[row.counted[1:].tolist()].tolist()
    return sum(losses) / len(losses)


def verdict(trials: Trials, base: str, config: Any, quantization: str) -> str:
    settings = RUN | {"model_id": base, "quantization": quantization}
    settings["data"] = trials.rows("rows", [{"prompt": "?", "completion": row} for row in ROWS])
    try:
        describe_model(Settings.model_validate(settings | {"output_dir": trials.folder / "none"}))
    except ConfigError as error:
        return f"refused: {in_a_line(error)}"
    if not Path(base, "model.safetensors").exists():
        return "not tried"
    try:
        trial = trials.run(quantization, **settings)
    except Exception as error:
        return f"FAILS: {in_a_line(error)}"
    try:
        return compared(trial, base, config)
    except Exception as error:
        return f"WRONG: {type(error).__name__}: {in_a_line(error)}"


def compared(trial: Trial, base: str, config: Any) -> str:
    run = trial.coordinator.loaded
    quantised = run.fingerprint.source.recipe.quantised
    gaps, plain = export_gaps(base, trial.config.output_dir, quantised), plain_base(base, quantised)
    rows = [run.plan.corpus.train[index] for index in run.plan.batch(1)]
    apart = abs(trial.steps()[0]["loss"] - plain_loss(plain, rows))
    if not (gaps.is_right and apart < 1e-4):
        return f"WRONG: {gaps}, losses {apart:.1e} apart"
    if not streams(trial):
        return "WRONG: streamed, its gradient has other bits"
    return "ok" if trial.config.quantization == "nf4" else answered(trial, config)


def answered(trial: Trial, config: Any) -> str:
    """Compare a greedy answer with the exported model's, if transformers can generate with it."""
    merged = auto_class(config).from_pretrained(trial.config.output_dir / "model")
    merged.generation_config = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=0)
    try:
        theirs = merged.generate(TOKENS, attention_mask=torch.ones_like(TOKENS), use_cache=True)
    except Exception:
        return "ok: transformers cannot generate with it"
    replica = trial.coordinator.loaded.fingerprint.source.replica(CPU, 1, Recorder(Loss))
    replica.weights.fill(trial.weights)
    sampling = Sampling(count=1, temperature=0, max_new_tokens=4, ends=[0])
    leaves = [Leaf([TokenRow.uncounted(TOKENS[0].tolist())])]
    ours = replica.perform(Request("generation", leaves, 1, sampling=sampling)).rows[0].tokens
    return "ok" if ours.tolist() == theirs[0, TOKENS.shape[1] :].tolist() else "WRONG: its answer"


def streams(trial: Trial) -> bool:
    """Say whether a streamed base gives a resident one's bits, in every adapter's gradient."""
    run, gradients = trial.coordinator.loaded, []
    rows = [run.plan.corpus.train[index] for index in run.plan.batch(1)]
    for placement in (RESIDENT, Placement(is_checkpointed=True, kept=0)):
        replica = run.fingerprint.source.replica(CPU, 1, NextToken(), placement)
        replica.weights.fill(trial.weights)
        replica.compute([TokenRow(*row[:2]) for row in rows], 2, 0, train=True)
        gradients.append(replica.gradients.values)
    return torch.equal(*gradients) and gradients[0].any()


def examine(model_type: str, folder: Path) -> dict[str, Any]:
    os.environ["CLOUD_AGENTS_CACHE"] = str(folder / "cache")
    config, why_not = trainable_config(model_type)
    found, base = {"type": model_type, "transformers": why_not or "ok"}, str(folder / "base")
    if config is None:
        return found | {"lora": "not tried"}
    config.save_pretrained(base) if why_not else save_random(config, Path(base))
    trials = Trials(folder, torch.device("cpu"))
    found["lora"] = verdict(trials, base, config, "none")
    if found["lora"].startswith("ok"):
        found["nf4"] = verdict(trials, base, config, "nf4")
        with torch.device("meta"):
            found["packing"] = can_pack(auto_class(config).from_config(config))
    return found


def in_a_process(model_type: str) -> dict[str, Any]:
    def body() -> None:
        with (folder / "log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
            result.write_text(json.dumps(examine(model_type, folder)))
        os._exit(0)

    with tempfile.TemporaryDirectory() as name:
        folder, result = Path(name), Path(name, "result")
        process = multiprocessing.get_context("fork").Process(target=body)
        process.start()
        process.join(SECONDS)
        process.kill()
        ended = {"type": model_type, "transformers": "ok", "lora": "FAILS: it died or hung"}
        return json.loads(result.read_text()) if result.exists() else ended


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TYPES)
    types = parser.parse_args().types
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.disable()
    torch.set_num_threads(1)
    nf4.import_library()
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        examine("llama", Path(folder))  # So that each process starts with all imported.
    counts: Counter[str] = Counter()
    for found in map(in_a_process, types):
        print(json.dumps(found), flush=True)
        kind = "trainable" if found["transformers"] == "ok" else "other"
        counts.update(
            f"{kind}, {way}: {found[way].partition(':')[0]}" for way in {"lora", "nf4"} & set(found)
        )
    print(*(f"{name} {count}" for name, count in sorted(counts.items())), sep="\n")
    return any(name.endswith(("WRONG", "FAILS")) for name in counts)


if __name__ == "__main__":
    sys.exit(main())
