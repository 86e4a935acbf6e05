"""`cloud-agents generate`"""

import json
import logging
from argparse import Namespace
from pathlib import Path

from cloud_agents.cli.arguments import answer_limit, device_of, settings_of
from cloud_agents.errors import ConfigError
from cloud_agents.inference.generation import Generator
from cloud_agents.reporting.console import display, plain

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    words = [each for each in arguments.overrides if "=" not in each]
    if "=" in (arguments.prompt or "") and len(words) == (0 if arguments.file else 1):
        settings = [each for each in arguments.overrides if each not in words]  # One came first.
        arguments.overrides = [arguments.prompt, *settings]
        arguments.prompt = words[0] if words else None
    if (arguments.prompt is None) == (arguments.file is None):
        raise ConfigError("give one prompt, or a file of them with --file")
    config = settings_of(arguments)
    generator = Generator.open(config, arguments.checkpoint, device_of(arguments, config))
    limit = answer_limit(arguments, config)
    if arguments.prompt is not None:
        (answer,) = generator.answers(
            [generator.question(arguments.prompt, "the prompt").tokens], limit
        )
        print(plain(answer))
        return
    questions, notes = generator.questions_in(Path(arguments.file).expanduser())
    with display():
        for note in notes:
            log.warning("%s", note)
    answers = generator.answers([question.tokens for question in questions], limit)
    for question, answer in zip(questions, answers, strict=True):
        print(
            json.dumps({"prompt": question.prompt, "answer": answer, "row": question.place}),
            flush=True,
        )
