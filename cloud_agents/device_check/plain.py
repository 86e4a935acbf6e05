"""The same training as a plain torch loop, which shares only the rows and the first weights."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, BitsAndBytesConfig

from cloud_agents.config import Settings
from cloud_agents.data import Example
from cloud_agents.engine.architecture import auto_class, is_within
from cloud_agents.engine.devices import DTYPES
from cloud_agents.training.loading import LoadedRun
from cloud_agents.work.rows import in_parts


class PlainRun(NamedTuple):
    first: dict[str, Tensor]
    last: dict[str, Tensor]
    tokens_per_second: float


def plain_loop(
    config: Settings, run: LoadedRun, device: torch.device, steps: int, size: int
) -> PlainRun:
    """Train on `size` rows at once. The speed is that of the steps after the first."""
    source, dtype = run.fingerprint.source, DTYPES[config.precision]
    first, stored = source.initial_weights().named, dtype if config.lora else torch.float32
    model = _model(config, source.recipe.left_out, stored, device).train()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for name, parameter in trained.items():
        parameter.data.copy_(first[name])
    kind = torch.optim.SGD if config.optimizer == "sgd" else torch.optim.AdamW
    optimizer = kind(trained.values(), config.peak_learning_rate)
    torch.set_num_threads(1)
    marks = []
    for step in range(1, steps + 1):
        rows = [run.plan.corpus.train[index] for index in run.plan.batch(step)]
        tokens = sum(int(row.counted.sum()) for row in rows)
        for part in in_parts(rows, size):
            with torch.autocast(device.type, dtype, dtype != torch.float32):
                loss = model(**_collated(list(part), device), use_cache=False).loss
            (loss * sum(int(row.counted.sum()) for row in part) / tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        marks.append((time.monotonic(), tokens))
    speed = sum(tokens for _, tokens in marks[1:]) / (marks[-1][0] - marks[0][0])
    return PlainRun(first, {name: each.detach().cpu() for name, each in trained.items()}, speed)


def _model(config: Settings, left_out: list[str], dtype: torch.dtype, device: torch.device) -> Any:
    from peft import LoraConfig, get_peft_model

    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}, "use_kernels": False}
    if config.quantization == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    auto = auto_class(AutoConfig.from_pretrained(config.model_id))
    model = auto.from_pretrained(config.model_id, **options)
    if not config.lora:
        return model
    lora = LoraConfig(
        r=config.lora.r,
        lora_alpha=int(config.lora.alpha),
        target_modules="all-linear",
        exclude_modules=[n for n, _ in model.named_modules() if is_within(n, left_out)],
    )
    return get_peft_model(model, lora)


def _collated(rows: list[Example], device: torch.device) -> dict[str, Tensor]:
    tokens = [torch.tensor(row.tokens, dtype=torch.long) for row in rows]
    labels = [t.where(torch.tensor(r.counted), -100) for t, r in zip(tokens, rows, strict=True)]
    return {
        "input_ids": pad_sequence(tokens, batch_first=True).to(device),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100).to(device),
    }
