"""`cloud-agents invite`"""

import logging
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from cloud_agents.cli.arguments import settings_of
from cloud_agents.errors import CloudAgentsError, ConfigError, LoginError
from cloud_agents.launch.embedded import administered_pool
from cloud_agents.pool import accounts
from cloud_agents.pool.connection import Connection, read_certificate, split_login, write_secret
from cloud_agents.pool.http import is_loopback
from cloud_agents.pool.pool import Pool
from cloud_agents.reporting.console import display
from cloud_agents.transport.store_folder import tiers_of

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    url = arguments.url and split_login(arguments.url)[0]
    ca = arguments.ca_file and read_certificate(Path(arguments.ca_file))
    target = Path(arguments.to) if arguments.to else None
    with display(), administered_pool(config) as admin:
        login = accounts.login_of(admin.pool, arguments.name)
        if target and _holds_a_good_token(target, admin, login):
            log.info("%s already holds a good token for %s.", target, arguments.name)
            return
        place = {"url": url or admin.lan_url or admin.url, "ca": ca or admin.ca}
        invited = accounts.invite(admin, arguments.name).model_copy(update=place)
        if is_loopback(invited.url):
            log.warning(
                "The token's address, %s, works only on this machine. For others, give --url, "
                "or train and invite with open_to_lan=true.",
                invited.url,
            )
        if admin.tensors and not tiers_of(Path(admin.tensors)):
            log.info("While tensors are in %s, its agents need --tensor-store.", admin.tensors)
        if target is None:
            print(invited.token())
            return
        try:
            write_secret(target, invited.token() + "\n")
        except OSError as error:
            accounts.revoke(admin, arguments.name)
            raise ConfigError(f"--to: cannot write {target}: {error.strerror}") from None


def _holds_a_good_token(path: Path, admin: Connection, login: str) -> bool:
    if not path.exists():
        return False
    try:
        held = Connection.from_token(path.read_text("utf-8"))
    except (CloudAgentsError, OSError, ValueError):
        held = None
    if held is None or held.user != login:
        raise ConfigError(f"--to: {path} holds something else. Name a new file.")
    with closing(Pool.open(held.model_copy(update={"url": admin.url, "ca": admin.ca}))) as pool:
        try:
            pool.roles()
        except LoginError:
            return False
    return True
