"""`cloud-agents chat`"""

import io
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain

import torch

from cloud_agents.cli.arguments import answer_limit, device_of, settings_of
from cloud_agents.data import Question
from cloud_agents.data.conversation import ASSISTANT, USER, Conversation, Turn
from cloud_agents.data.template import as_messages
from cloud_agents.errors import DataError
from cloud_agents.inference.generation import Generator, toolbox_of
from cloud_agents.inference.model import open_model
from cloud_agents.objectives.scoring import Answer
from cloud_agents.reporting.console import plain
from cloud_agents.reporting.history import transcript

ANEW, LEAVE = "/new", "/exit"
HALF_A_LETTER = "\N{REPLACEMENT CHARACTER}"


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    opened, limit = open_model(config, arguments.checkpoint), answer_limit(arguments, config)
    generator = Generator(opened, device_of(arguments, config), limit, toolbox_of(opened, config))
    generator.filled("", "a line")  # A template that no line can fill is refused at once.
    exchanges: list[list[Turn]] = []
    for line in _lines():
        if line == ANEW:
            exchanges.clear()
            continue
        try:
            question = generator.question(line, "That line")
        except DataError as error:
            print(error, file=sys.stderr)
            continue
        if not generator.scoring.labels:  # A classifier takes each line alone.
            exchanges.append([Turn(USER, generator.filled(line, "That line"))])
            question = _fitted(generator, question, exchanges, limit)
        if generator.scoring.labels or generator.scoring.tools:
            (answer,) = generator.answers([question], arguments.temperature)
            print(plain("\n".join(transcript(answer.as_record()))), flush=True)
        else:
            answer = _streamed(generator, question, arguments.temperature)
        if exchanges:
            exchanges[-1] += _remembered(answer)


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


def _fitted(
    generator: Generator, question: Question, exchanges: list[list[Turn]], max_new_tokens: int
) -> Question:
    """Ask it after the earlier turns. The oldest are forgotten until an answer has room."""
    context, encoder = generator.context, generator.encoder
    while True:
        conversation = Conversation(list(chain(*exchanges))).with_system(encoder.system)
        prompt = encoder.prompt(conversation)
        fits = not context or len(prompt) + min(max_new_tokens, context // 2) <= context
        if fits or len(exchanges) == 1:
            return question._replace(tokens=prompt, messages=as_messages(conversation.turns))
        del exchanges[0]
        print("(The oldest turn no longer fits, and is forgotten.)", file=sys.stderr)


def _remembered(answer: Answer) -> list[Turn]:
    """Return its turns, but no malformed or unanswered call, which a template may refuse."""
    turns = [*answer.episode.turns[:-1]] if answer.episode else []
    kept = [turn for turn in turns if turn.calls or turn.tool]
    return [*kept, Turn(ASSISTANT, answer.text)]


def _streamed(generator: Generator, question: Question, temperature: float) -> Answer:
    tokens: list[int] = []
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        print(plain(text[shown:]), end="", flush=True)
        shown = max(shown, len(text))

    def on_tokens(newest: torch.Tensor) -> None:
        tokens.append(int(newest))
        show(generator.scoring.decode(tokens).rstrip(HALF_A_LETTER))

    generator.on_tokens = on_tokens
    (answer,) = generator.answers([question], temperature)
    show(answer.text + "\n")
    return answer
