"""The speed of DPO and GRPO against TRL, with LoRA on SmolLM2-135M-Instruct."""

import json
from pathlib import Path

from example_rows import turn
from harness import (
    Config,
    Run,
    chat,
    run_parts,
    tokens_per_second,
    trl,
)

from cloud_agents.checkpoints.journal import EVENTS, read_journal

# It differs within every group, so that we skip no backward pass.
REWARD = "def spread(completion_ids, **_):\n    return [sum(ids) / 1e5 for ids in completion_ids]"


def with_rows(data: Path, path: Path, shape) -> Config:
    """`shape` makes rows of a question, its answer and another question's answer."""
    rows = [json.loads(line) for line in (data / "gsm8k-train.jsonl").read_text().splitlines()]
    made = (
        shape(a["question"], a["answer"], b["answer"])
        for a, b in zip(rows[:200], rows[200:400], strict=True)
    )
    path.write_text("".join(json.dumps(row) + "\n" for some in made for row in some))
    return chat(data) | {"data": str(path), "batch_size": 2}


def pair(question: str, right: str, wrong: str) -> list[dict]:
    answers = {"chosen": turn("assistant", right), "rejected": turn("assistant", wrong)}
    return [{"prompt": turn("user", question), **answers}]


def for_grpo(data: Path, folder: Path) -> Config:
    (folder / "reward.py").write_text(REWARD)
    config = with_rows(
        data, folder / "prompts.jsonl", lambda q, a, _: [{"prompt": turn("user", q), "answer": a}]
    )
    return config | {
        "objective": "grpo",
        "rewards": f"{folder}/reward.py:spread",
        "max_new_tokens": 64,
    }


def dpo(data: Path, folder: Path) -> None:
    """Both are timed from when their model is loaded, so the reference's pass is included."""
    config = with_rows(data, folder / "pairs.jsonl", pair) | {"objective": "dpo", "max_steps": 4}
    (run := Run(config, folder)).finish()
    began = next(
        line["at"] for line in read_journal(run.output / EVENTS) if line["event"] == "joined"
    )
    ours, theirs = run.steps()[-1]["elapsed"] - began, trl(config)
    peer = theirs[-1]["elapsed"] - theirs[0]["elapsed"]
    print(f"pairs a second: {16 / ours:.3f}, TRL {16 / peer:.3f}, {peer / ours:.2f} x")


def grpo(data: Path, folder: Path) -> None:
    config = for_grpo(data, folder) | {"max_steps": 3}
    (run := Run(config, folder)).finish()
    ours, peer = tokens_per_second(run.steps()), tokens_per_second(trl(config)[1:])
    print(f"answer tokens a second: {ours:.1f}, TRL {peer:.1f}, {ours / peer:.2f} x")


if __name__ == "__main__":
    run_parts(__doc__, dpo, grpo)
