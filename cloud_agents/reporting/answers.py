"""The model's answers to held-out prompts, before training and after."""

from collections.abc import Iterator
from typing import Any

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.data import Examples, Question
from cloud_agents.engine.devices import choose_device
from cloud_agents.engine.source import ModelSource
from cloud_agents.inference.generation import Generator
from cloud_agents.inference.model import InferenceModel

STREAM_PROMPT = 16  # Tokens of a window that serve as its prompt.
SHORTEST, LONGEST = 32, 256


def compare_answers(
    config: Settings, held_out: Examples, source: ModelSource, tokenizer: Any
) -> Iterator[str]:
    rows = []
    for index in range(0, len(held_out), config.rows_together)[: config.show_answers]:
        tokens, counted = held_out[index]
        cut = int(counted.argmax()) if counted.any() else len(tokens)
        cut = cut if cut > 1 else min(STREAM_PROMPT, len(tokens) // 2)
        rows.append((tokens[:cut].tolist(), tokens[cut:][counted[cut:]].tolist()))

    if not rows:
        return
    answers = {}
    last = Checkpoint.read(CheckpointStore(config.output_dir).find("last"))
    longest = max(len(wanted) or config.max_new_tokens for _, wanted in rows)
    most = min(LONGEST, max(SHORTEST, longest + 8))
    opened = InferenceModel(config, source, tokenizer, last)
    generator = Generator(opened, choose_device(config.agent_device), most)
    for label in ("before", "after") if source.base else ("after",):
        generator.load(opened._replace(checkpoint=last if label == "after" else None))
        questions = [Question("", prompt, "", None, {}) for prompt, _ in rows]
        answers[label] = [answer.text for answer in generator.answers(questions)]

    for index, (prompt, wanted) in enumerate(rows):
        texts = {
            "prompt": _last_turn(tokenizer.decode(prompt), tokenizer.eos_token),
            **{label: given[index] for label, given in answers.items()},
            "wanted": tokenizer.decode(wanted, skip_special_tokens=True),
        }
        yield ""
        for label, text in list(texts.items())[: None if wanted else -1]:
            for special in tokenizer.all_special_tokens:
                text = text.replace(special, "")
            yield f"{label + ':':8}{' '.join(text.split())}"


def _last_turn(prompt: str, end: str | None) -> str:
    """Leave out a template's system turn, its start of the answer, and its name for the user."""
    turns = prompt.split(end) if end else [prompt]
    return turns[-2].strip().partition("\n")[2] or turns[-2] if len(turns) > 1 else prompt
