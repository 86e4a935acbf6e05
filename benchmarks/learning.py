"""What the recipes in config/ teach, beside TRL where it can do the same."""

import json
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import yaml
from harness import COMMAND, Config, Run, run_parts, trl
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[1]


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


if __name__ == "__main__":
    run_parts(__doc__, tools, dpo, grpo)
