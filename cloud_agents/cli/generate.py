"""`cloud-agents generate`"""

import json
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import TextIO

from cloud_agents.cli.arguments import answer_limit, backend_of, device_of, settings_of
from cloud_agents.errors import ConfigError
from cloud_agents.inference.generation import Generator, Prompter, toolbox_of
from cloud_agents.inference.model import open_model
from cloud_agents.objectives.scoring import Answer
from cloud_agents.reporting.console import display, plain


def run(arguments: Namespace) -> None:
    words = [each for each in arguments.overrides if "=" not in each]
    if "=" in (arguments.prompt or "") and len(words) == (0 if arguments.file else 1):
        settings = [each for each in arguments.overrides if each not in words]  # One came first.
        arguments.overrides = [arguments.prompt, *settings]
        arguments.prompt = words[0] if words else None
    if (arguments.prompt is None) == (arguments.file is None):
        raise ConfigError("give one prompt, or a file of them with --file")
    if arguments.pool and not arguments.file:
        raise ConfigError("--pool is for a file of prompts. Give --file, or drop --pool.")
    config = settings_of(arguments)
    opened, limit = open_model(config, arguments.checkpoint), answer_limit(arguments, config)
    toolbox = toolbox_of(opened, config)
    if arguments.prompt is not None:
        generator = Generator(opened, device_of(arguments, config), limit, toolbox)
        (answer,) = generator.answers([generator.question(arguments.prompt, "the prompt")])
        print(plain(answer.text))
        return
    file, backend = Path(arguments.file).expanduser(), backend_of(arguments, config)
    with display() as shown:
        # On a terminal the answers show the progress, and a bar would be drawn over them.
        progress = (lambda *_: None) if sys.stdout.isatty() else shown.computing
        Prompter(opened, limit, toolbox).answer_file(
            file, backend, partial(_print, sys.stdout), progress
        )


def _print(output: TextIO, answer: Answer) -> None:
    """`output` is given, since a progress bar puts its own in the place of `sys.stdout`."""
    record = answer.as_record()
    keys = ("prompt", "answer", "row", "confidence", "episode")
    line = {key: record[key] for key in keys if key in record}
    print(json.dumps(line), file=output, flush=True)
