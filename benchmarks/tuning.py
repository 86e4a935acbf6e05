"""A search for the defaults of `mode: local`, with many trials side by side on one GPU.

Every job of every trial is one row of a stack of weights, and `vmap` runs them as one model.
The first trial of a generation is `mode: sync`. It needs only torch, transformers and PEFT.
"""

import argparse
import json
import math
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.func import functional_call, vmap
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

JOBS, ROWS, LENGTH, BLOCK = 4, 6, 64, 64
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The steps, warm-up steps, peak rate, last rate and weight decay of each task.
TASKS = {
    "scratch": (2000, 100, 1e-3, 1e-4, 0.1),
    "full": (200, 10, 2e-4, 0, 0),
    "lora": (200, 10, 2e-3, 0, 0),
}
SPACE = {
    "rate_factor": [0.5, 1, 1.5, 2, 3, 4],
    "beta1": [0, 0.3, 0.5, 0.7, 0.8, 0.9],
    "ramp": [1, 2, 3, 5],
    "outer_rate": [0.3, 0.4, 0.5, 0.6, 0.8, 1.0],
    "outer_momentum": [0, 0.15, 0.3, 0.45, 0.6, 0.7],
    "outer_end": [0.25, 0.5, 1, 1.5],
}
SYNC = dict.fromkeys(SPACE, 1) | {"beta1": 0.9}


def load(task: str, text: Path, base: str) -> tuple[torch.nn.Module, torch.Tensor]:
    if task == "scratch":
        sizes = {"n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": LENGTH, "vocab_size": 256}
        config = AutoConfig.for_model("gpt2", activation_function="gelu_pytorch_tanh", **sizes)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        tokens = list(text.read_bytes())
    else:
        model = AutoModelForCausalLM.from_pretrained(
            base, dtype=torch.float32, attn_implementation="eager"
        )
        tokens = AutoTokenizer.from_pretrained(base)(text.read_text())["input_ids"]
    if task == "lora":
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    windows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH], device=DEVICE)
    return model.eval().to(DEVICE), windows.view(-1, LENGTH)


def four_bits(values: torch.Tensor) -> torch.Tensor:
    blocks = functional.pad(values, (0, -values.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 7
    return ((blocks / scales).round() * scales).flatten(-2)[..., : values.shape[-1]]


def orthogonal(matrices: torch.Tensor) -> torch.Tensor:
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = functional.normalize(matrices.mT if tall else matrices, dim=(-2, -1)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.mT if tall else x) * 0.2 * math.sqrt(max(x.shape[-2:]))


class Stack:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        ends = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
        self.hidden = [
            name
            for name, p in self.trained.items()
            if p.ndim == 2 and all(p is not e for e in ends)
        ]
        self.first = torch.cat([p.detach().flatten() for p in self.trained.values()])
        self.decays = torch.cat(
            [torch.full_like(p, p.ndim > 1).flatten() for p in self.trained.values()]
        )
        self.mask = torch.full((1, 1, LENGTH, LENGTH), -1e9, device=DEVICE).triu(1)

    def named(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = flat.flatten(0, -2).split([p.numel() for p in self.trained.values()], -1)
        pairs = zip(self.trained.items(), parts, strict=True)
        return {name: part.unflatten(-1, p.shape) for (name, p), part in pairs}

    def losses(self, weights: torch.Tensor, batches: torch.Tensor) -> torch.Tensor:
        def loss(named: dict, rows: torch.Tensor) -> torch.Tensor:
            inputs = {"input_ids": rows, "attention_mask": self.mask, "use_cache": False}
            logits = functional_call(self.model, named, (), inputs).logits
            return -logits[:, :-1].log_softmax(-1).gather(-1, rows[:, 1:, None]).mean()

        return vmap(loss)(self.named(weights), batches)


def train(stack: Stack, windows: torch.Tensor, trials: list[dict], options) -> list[float]:
    steps, warm_up, peak, last, decay = TASKS[options.task]
    steps, count, span = options.steps or steps, len(trials), options.local_steps
    knob = {k: torch.tensor([t[k] for t in trials], device=DEVICE).view(-1, 1, 1) for k in SPACE}
    held_out, rows = windows[-256:], windows[:-256]
    passes = [torch.randperm(len(rows)) for _ in range(steps * JOBS * ROWS // len(rows) + 1)]
    order = torch.cat(passes)[: steps * JOBS * ROWS].view(steps, JOBS, ROWS).to(DEVICE)
    masters = stack.first.repeat(count, 1, 1)
    start, published, velocity = masters.clone(), masters.clone(), torch.zeros_like(masters)
    weights = masters.repeat(1, JOBS, 1)
    mean, square = torch.zeros_like(weights), torch.zeros_like(weights)
    age = torch.zeros(count, 1, 1, device=DEVICE)
    for step in range(steps):
        falling = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
        rate = peak * (step + 1) / warm_up if step < warm_up else last + (peak - last) * falling
        leaf = weights.detach().requires_grad_()
        total = stack.losses(leaf, rows[order[step]].repeat(count, 1, 1)).sum()
        (gradient,) = torch.autograd.grad(total, leaf)
        gradient[0] = gradient[0].mean(0)
        gradient /= gradient.norm(dim=-1, keepdim=True).clamp_min(1)
        age += 1
        mean.lerp_(gradient, 1 - knob["beta1"])
        square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
        update = mean / square.sqrt().add_(1e-9)
        update *= (1 - 0.99**age).sqrt() / (1 - knob["beta1"] ** age)
        if options.inner == "muon":
            means, updates = stack.named(mean), stack.named(update)
            for name in stack.hidden:
                updates[name].copy_(orthogonal(means[name]))
        update.addcmul_(weights, stack.decays, value=decay)
        weights.addcmul_(update, -rate * knob["rate_factor"] * (age / knob["ramp"]).clamp_max(1))
        if (step + 1) % span == 0:
            moved = four_bits(start - weights).mean(1, keepdim=True)
            velocity.mul_(knob["outer_momentum"]).add_(moved)
            outer = knob["outer_rate"] * (1 + (knob["outer_end"] - 1) * step / steps)
            masters -= outer * (moved + knob["outer_momentum"] * velocity)
            before, published = published, published + four_bits(masters - published)
            start = before if options.delay else published
            weights[1:], mean[1:], square[1:], age[1:] = start[1:], 0, 0, 0
    masters[0] = weights[0, :1]
    with torch.no_grad():
        parts = [stack.losses(masters, part.repeat(count, 1, 1)) for part in held_out.split(16)]
    return torch.stack(parts).mean(0).nan_to_num(99).tolist()


def near(trial: dict) -> dict:
    def nudged(name: str) -> float:
        place = SPACE[name].index(trial[name]) + random.choice([-1, 0, 0, 1])
        return SPACE[name][min(max(place, 0), len(SPACE[name]) - 1)]

    return {name: nudged(name) for name in SPACE}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("inner", choices=["adamw", "muon"])
    parser.add_argument("--base", default="EleutherAI/pythia-14m")
    for flag, default in {"trials": 24, "generations": 3, "local-steps": 20, "delay": 1}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    random.seed(0)
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)
    model, windows = load(options.task, options.text, options.base)
    stack, tried = Stack(model), []
    for _ in range(options.generations):
        best = [trial for _, trial in sorted(tried, key=lambda each: each[0])[:3]]
        trials = [
            near(random.choice(best)) if best else {k: random.choice(v) for k, v in SPACE.items()}
            for _ in range(options.trials - 1)
        ]
        torch.manual_seed(0)
        sync, *losses = train(stack, windows, [SYNC, *trials], options)
        tried += zip(losses, trials, strict=True)
        for loss, trial in zip(losses, trials, strict=True):
            print(json.dumps({"loss": round(loss, 4), "sync": round(sync, 4), **trial}), flush=True)


if __name__ == "__main__":
    main()
