"""The model's answers to held-out prompts, before training and after."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from cloud_agents.config import Settings
from cloud_agents.data import Examples
from cloud_agents.engine.generation import answer

STREAM_PROMPT = 16  # Tokens of a window that serve as its prompt.
SHORTEST, LONGEST = 32, 256


def compare_answers(
    config: Settings, held_out: Examples, base: Path | None, tokenizer: Any
) -> Iterator[str]:
    rows = []
    for index in range(min(config.show_answers, len(held_out))):
        tokens, counted = held_out[index]
        cut = int(counted.argmax())
        cut = cut if cut > 1 else min(STREAM_PROMPT, len(tokens) // 2)
        rows.append((tokens[:cut].tolist(), tokens[cut:][counted[cut:]].tolist()))

    answers = {}
    folders = {"before": base, "after": config.output_dir / "model"}
    for label, folder in folders.items():
        if folder and rows:
            model = AutoModelForCausalLM.from_pretrained(
                folder, dtype="float32", trust_remote_code=config.trust_remote_code
            )
            answers[label] = [
                answer(model, tokenizer, prompt, min(LONGEST, max(SHORTEST, len(wanted) + 8)))
                for prompt, wanted in rows
            ]
            del model

    for index, (prompt, wanted) in enumerate(rows):
        texts = {
            "prompt": _last_turn(tokenizer.decode(prompt), tokenizer.eos_token),
            **{label: given[index] for label, given in answers.items()},
            "wanted": tokenizer.decode(wanted, skip_special_tokens=True),
        }
        yield ""
        for label, text in texts.items():
            for special in tokenizer.all_special_tokens:
                text = text.replace(special, "")
            yield f"{label + ':':8}{' '.join(text.split())}"


def _last_turn(prompt: str, end: str | None) -> str:
    """Leave out a template's system turn, its opening of the answer, and its name for the user."""
    turns = prompt.split(end) if end else [prompt]
    return turns[-2].strip().partition("\n")[2] or turns[-2] if len(turns) > 1 else prompt
