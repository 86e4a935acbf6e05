"""`cloud-agents doctor`"""

from argparse import Namespace

from cloud_agents.cli.arguments import connection_of, settings_of
from cloud_agents.reporting.checkup import Checkup
from cloud_agents.reporting.console import plain


def run(arguments: Namespace) -> int:
    checkup = Checkup(settings_of(arguments), lambda: connection_of(arguments))
    failed = False
    for name, finding in checkup.findings(arguments.only):
        failed |= finding.verdict == "FAIL"
        print(plain(f"{finding.verdict:6}{name:12}{finding.text}"), flush=True)
    return int(failed)
