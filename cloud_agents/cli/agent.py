"""`cloud-agents agent`"""

import logging
import os
import sys
from argparse import Namespace

from cloud_agents.cli.arguments import agent_options, connection_of
from cloud_agents.errors import DeviceLostError
from cloud_agents.reporting.console import display
from cloud_agents.system.libraries import importing

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    connection, options = connection_of(arguments), agent_options(arguments)
    with importing():
        from cloud_agents.agent.process import serve

    with display():
        log.info("Serving the pool %s at %s.", connection.pool, connection.url)
        try:
            serve(connection, options)
        except DeviceLostError as error:
            log.warning("The device failed (%s), so this agent starts afresh.", error)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
