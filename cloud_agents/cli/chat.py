"""`cloud-agents chat`"""

import io
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

import torch

from cloud_agents.cli.arguments import answer_limit, device_of, settings_of
from cloud_agents.data.conversation import ASSISTANT, USER, Conversation, Turn
from cloud_agents.errors import DataError
from cloud_agents.inference.generation import Generator
from cloud_agents.inference.opening import open_model
from cloud_agents.reporting.console import plain

ANEW, LEAVE = "/new", "/exit"
HALF_A_LETTER = "\N{REPLACEMENT CHARACTER}"


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    opened, limit = open_model(config, arguments.checkpoint), answer_limit(arguments, config)
    generator = Generator(opened, device_of(arguments, config), limit)
    generator.filled("", "a line")  # A template that no line can fill is refused at once.
    turns: list[Turn] = []
    for line in _lines():
        if line == ANEW:
            turns.clear()
            continue
        try:
            question = generator.question(line, "That line")
        except DataError as error:
            print(error, file=sys.stderr)
            continue
        if generator.scoring.labels:  # A classifier takes each line alone.
            print(plain(*generator.answers([question.tokens], arguments.temperature)), flush=True)
            continue
        turns.append(Turn(USER, generator.filled(line, "That line")))
        prompt = _fitted(generator, turns, limit)
        turns.append(Turn(ASSISTANT, _streamed(generator, prompt, arguments.temperature)))


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # A stray byte must not end the conversation.
        sys.stdin.reconfigure(errors="surrogateescape")
    if at_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import_module("readline")  # With it, the arrow keys work.
        print(f"{ANEW} forgets the conversation, and {LEAVE} or Ctrl-D ends it.")
    with suppress(EOFError):
        while (line := input("\n> " if at_terminal else "").strip()) != LEAVE:
            if line:
                yield line


def _fitted(generator: Generator, turns: list[Turn], max_new_tokens: int) -> list[int]:
    """Return the prompt. The oldest turns are forgotten until an answer has room."""
    context = generator.context
    while True:
        prompt = generator.encoder.prompt(Conversation(turns))
        fits = not context or len(prompt) + min(max_new_tokens, context // 2) <= context
        if fits or len(turns) == 1:
            return prompt
        del turns[:2]
        print("(The oldest turn no longer fits, and is forgotten.)", file=sys.stderr)


def _streamed(generator: Generator, prompt: list[int], temperature: float) -> str:
    tokens: list[int] = []
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        print(plain(text[shown:]), end="", flush=True)
        shown = max(shown, len(text))

    def on_tokens(newest: torch.Tensor) -> None:
        tokens.append(int(newest))
        show(generator.scoring.decode(tokens).rstrip(HALF_A_LETTER))

    (answer,) = generator.answers([prompt], temperature, on_tokens)
    show(answer + "\n")
    return answer
