"""How near the distillation recipe brings the student to its teacher, against plain tuning."""

import json
import time
from itertools import product
from pathlib import Path

import torch
from harness import TEACHER, Config, Run, recipe, run_parts
from transformers import AutoModelForCausalLM, AutoTokenizer

SEEDS = range(3)


def trained(config: Config, folder: Path) -> Run:
    summary = (run := Run(config, folder)).finish()
    print(f"{summary['steps']} steps, {time.monotonic() - run.started:.0f} s in all")
    return run


def nearness(model: str | Path, teachers: list, chats: list) -> str:
    """Compare whole distributions at the answers' tokens, with only transformers."""
    pairs = zip(teachers, at_the_answers(model, chats), strict=True)
    theirs, own = (torch.cat(each) for each in zip(*pairs, strict=True))
    kl = (theirs.exp() * (theirs - own)).sum(1).mean()
    return f"KL {kl:.3f}, agreement {(theirs.argmax(1) == own.argmax(1)).float().mean():.3f}"


@torch.no_grad()
def at_the_answers(model: str | Path, chats: list) -> list[torch.Tensor]:
    words, found = AutoTokenizer.from_pretrained(TEACHER), []
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    for chat in chats:
        start = len(words.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
        whole = words.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        found.append(loaded(whole).logits[0, start - 1 : -2].log_softmax(-1))
    return found


def distill(data: Path, folder: Path) -> None:
    config = recipe("distill") | {"export_dtype": "fp32"}
    rows = map(json.loads, Path(config["eval_data"]).read_text().splitlines())
    chats = [row["prompt"] + row["completion"] for row in rows]
    teachers = at_the_answers(TEACHER, chats)
    print("before:", nearness(config["model_id"], teachers, chats))
    ways = {
        "distilled": config,
        "tuned": {k: v for k, v in config.items() if k not in ("objective", "distill")},
    }
    for (name, own), seed in product(ways.items(), SEEDS):
        run = trained(own | {"seed": seed}, folder / f"{name}-{seed}")
        print(f"{name}, seed {seed}:", nearness(run.output / "model", teachers, chats))


if __name__ == "__main__":
    run_parts(__doc__, distill)
