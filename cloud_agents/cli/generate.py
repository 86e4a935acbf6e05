"""`cloud-agents generate`"""

import json
import logging
from argparse import Namespace
from pathlib import Path

from cloud_agents.cli.arguments import answer_limit, device_of, settings_of
from cloud_agents.errors import ConfigError
from cloud_agents.inference.generation import Asker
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
    asker = Asker(config, arguments.checkpoint, device_of(arguments, config))
    limit = answer_limit(arguments, config)
    if arguments.prompt is not None:
        (answer,) = asker.answers([asker.question(arguments.prompt, "the prompt")], limit)
        print(plain(answer))
        return
    questions, notes = asker.questions_in(Path(arguments.file).expanduser())
    with display():
        for note in notes:
            log.warning("%s", note)
    answers = asker.answers(questions, limit)
    for question, answer in zip(questions, answers, strict=True):
        print(
            json.dumps({"prompt": question.prompt, "answer": answer, "row": question.place}),
            flush=True,
        )
