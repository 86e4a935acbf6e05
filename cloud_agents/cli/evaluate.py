"""`cloud-agents evaluate`"""

import json
import logging
from argparse import Namespace

from cloud_agents.cli.arguments import backend_of, paths_among, settings_of
from cloud_agents.errors import ConfigError
from cloud_agents.inference.evaluation import measure
from cloud_agents.reporting.console import display
from cloud_agents.reporting.evaluations import figures_of, save_answers, tables_of

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    files = paths_among(arguments)
    if files[1:]:
        raise ConfigError("evaluate takes one file, or a pattern in quotes, and then key=value")
    config = settings_of(arguments)
    backend, file = backend_of(arguments, config), next(iter(files), None)
    with display() as shown:
        measured = measure(config, file, arguments.checkpoint, backend, shown.computing)
        for note in measured.corpus.notes if file else ():
            log.warning("%s", note)
        if path := save_answers(measured, file):
            log.info("The answers are in %s", path)
        else:
            log.info("To see and judge the model's answers too, set scores.")
    figures = figures_of(measured)
    print(json.dumps(figures, indent=2) if arguments.json else "\n\n".join(tables_of(figures)))
