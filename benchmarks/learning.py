"""What the recipes in config/ teach, beside TRL where it can do the same."""

import json
import re
import subprocess
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import torch
import yaml
from harness import COMMAND, Config, Run, run_parts, trl
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[1]
SEEDS = range(3)
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def recipe(name: str) -> Config:
    text = (ROOT / f"config/{name}.yaml").read_text()
    return yaml.safe_load(text.replace("config/", f"{ROOT}/config/"))


def trained(config: Config, folder: Path) -> Run:
    summary = (run := Run(config, folder)).finish()
    print(f"{summary['steps']} steps, {time.monotonic() - run.started:.0f} s in all")
    return run


def answers(
    model: str | Path, tokenizer: Path, chats: list, most: int, **more: object
) -> list[str]:
    words = AutoTokenizer.from_pretrained(tokenizer, padding_side="left")
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    asked = words.apply_chat_template(chats, **options, **more)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    output = loaded.generate(**asked, max_new_tokens=most, do_sample=False)
    return words.batch_decode(output[:, asked["input_ids"].shape[1] :], skip_special_tokens=True)


def call_in(text: str) -> object:
    """Any JSON object will do, so that the untrained model need not know the tags."""
    with suppress(ValueError, TypeError):
        return json.loads(re.search(r"(?s)\{.*\}", text)[0])
    return None


def tools(data: Path, folder: Path) -> None:
    """The exported model is judged with only transformers."""
    exported = trained(config := recipe("tools"), folder).output / "model"
    rows = [json.loads(line) for line in Path(config["eval_data"]).read_text().splitlines()]
    wanted = [row["messages"][1]["tool_calls"][0]["function"] for row in rows]
    for name, model in {"before": config["model_id"], "after": exported}.items():
        chats = [row["messages"][:1] for row in rows]
        texts = answers(model, exported, chats, 48, tools=rows[0]["tools"])
        right = sum(call_in(text) == call for text, call in zip(texts, wanted, strict=True))
        print(f"{name}: {right} of {len(rows)} calls are right")


def scores(config: Config, folder: Path) -> None:
    for line in trained(config, folder).lines():
        if "scores" in line:
            print(f"ours at step {line['step']}: {line['scores']}")


def dpo(data: Path, folder: Path) -> None:
    scores(config := recipe("dpo"), folder)
    print(f"TRL: {trl(config)[-1]['reward_accuracy']}")


def grpo(data: Path, folder: Path) -> None:
    scores(config := recipe("grpo"), folder)
    trl(config | {"output_dir": str(folder / "trl")})
    theirs = [f"model_id={folder / 'trl'}", f"output_dir={folder / 'none'}", "--checkpoint", "0"]
    words = ["evaluate", "--json", "--config", str(folder / "config.yaml"), *theirs]
    print(f"TRL: {json.loads(subprocess.check_output([*COMMAND, *words]))['scores']}")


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


def on_policy(data: Path, folder: Path) -> None:
    config = recipe("distill") | {"max_new_tokens": 48, "learning_rate": 2e-4}
    config["distill"]["on_policy"] = True
    scores(config, folder)


def grpo_tools(data: Path, folder: Path) -> None:
    for seed in SEEDS:
        scores(recipe("grpo-tools") | {"seed": seed}, folder / str(seed))


if __name__ == "__main__":
    run_parts(__doc__, tools, dpo, grpo, distill, on_policy, grpo_tools)
