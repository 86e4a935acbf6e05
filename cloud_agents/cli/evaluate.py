"""`cloud-agents evaluate`"""

import json
import logging
import os
from argparse import Namespace

from cloud_agents.cli.arguments import device_of, settings_of
from cloud_agents.errors import ConfigError
from cloud_agents.inference.evaluation import measure
from cloud_agents.reporting.console import display, plain
from cloud_agents.reporting.evaluations import figures_of, save_answers

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    # A file's name may have an = in it too.
    files = [each for each in arguments.overrides if "=" not in each or os.path.lexists(each)]
    arguments.overrides = [each for each in arguments.overrides if each not in files]
    if files[1:]:
        raise ConfigError("evaluate takes one file, or a pattern in quotes, and then key=value")
    config = settings_of(arguments)
    device, file = device_of(arguments, config), next(iter(files), None)
    with display() as shown:
        measured = measure(config, files or None, arguments.checkpoint, device, shown.computing)
        for note in measured.corpus.notes if file else ():
            log.warning("%s", note)
        if path := save_answers(measured, file):
            log.info("The answers are in %s", path)
        else:
            log.info("To see and judge the model's answers too, set scores.")
    figures = figures_of(measured)
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return
    rows = [(name, f"{figures[name]:,}") for name in ("step", "examples")]
    means = [("eval_loss", figures["eval_loss"]), *figures["scores"].items()]
    rows += [(plain(name), f"{value:.4f}") for name, value in means]
    width = max(len(name) for name, _ in rows)
    print("\n".join(f"{name:{width}}  {value:>10}" for name, value in rows))
