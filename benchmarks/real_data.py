"""What training on real data reaches, through the embedded CouchDB and Ray."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from harness import Run, chat, run_parts, shakespeare
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, BATCH, RATE = 20, 8, 2e-4
GENERATE = """
import sys
sys.modules["cloud_agents"] = sys.modules["peft"] = None
from transformers import pipeline
turn = {"role": "user", "content": "Ann has 3 boxes of 4 pens. How many pens has she?"}
reply = pipeline("text-generation", sys.argv[1])([turn], max_new_tokens=60, do_sample=False)
print(reply[0]["generated_text"][-1]["content"])
"""


def from_scratch(data: Path, folder: Path) -> None:
    summary = Run(shakespeare(data), folder).finish()
    print(f"shakespeare: evaluation loss {summary['eval_loss']:.4f} in {summary['seconds']:.0f} s")


def gsm8k(data: Path, folder: Path) -> None:
    config = chat(data) | {"eval_data": str(data / "gsm8k-test.jsonl"), "max_steps": STEPS}
    run = Run(config | {"learning_rate": RATE}, folder)
    run.finish()
    before, after = (line["eval_loss"] for line in run.lines() if "eval_loss" in line)
    print(f"gsm8k: evaluation loss {before:.4f} before and {after:.4f} after", flush=True)
    subprocess.run([sys.executable, "-c", GENERATE, run.output / "model"], check=True)
    plain = plain_peft(config["model_id"], data)
    print(f"gsm8k: a plain PEFT loop ends at {plain:.4f}, {abs(after / plain - 1):.2%} away")


def plain_peft(model_id: str, data: Path) -> float:
    """It uses none of our code, and draws its own first adapter."""
    tokenizer = AutoTokenizer.from_pretrained(model_id)

    def encode(line: str) -> tuple[torch.Tensor, torch.Tensor]:
        row = json.loads(line)
        turn = {"role": "user", "content": row["question"]}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer.encode(row["answer"]), tokenizer.eos_token_id]
        tokens, labels = prompt + answer, [-100] * len(prompt) + answer
        return torch.tensor([tokens[:512]]), torch.tensor([labels[:512]])

    def mean_loss(rows: list) -> float:
        tokens, total = sum(int((labels != -100).sum()) for _, labels in rows), 0.0
        for inputs, labels in rows:
            loss = model(input_ids=inputs, labels=labels, num_items_in_batch=tokens).loss
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
        return total

    train, test = (
        [encode(line) for line in (data / f"gsm8k-{name}.jsonl").read_text().splitlines()]
        for name in ("train", "test")
    )
    torch.manual_seed(0)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_id, dtype="float32"), lora)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    order = np.random.RandomState([0, 0]).permutation(len(train))
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * step / STEPS)) / 2
        mean_loss([train[index] for index in order[step * BATCH : (step + 1) * BATCH]])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return mean_loss(test)


if __name__ == "__main__":
    run_parts(__doc__, from_scratch, gsm8k)
