"""`cloud-agents invite`"""

import logging
import os
import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from cloud_agents.cli.arguments import settings_of
from cloud_agents.errors import CloudAgentsError, ConfigError, LoginError
from cloud_agents.launch.embedded import administered_pool
from cloud_agents.pool import accounts
from cloud_agents.pool.connection import Connection, read_certificate
from cloud_agents.pool.http import ONLY_TLS, is_loopback
from cloud_agents.pool.pool import Pool
from cloud_agents.reporting.console import display
from cloud_agents.system.files import write_secret
from cloud_agents.transport.store_folder import tiers_of

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    ca = arguments.ca_file and read_certificate(Path(arguments.ca_file))
    target = Path(arguments.to).expanduser() if arguments.to else None
    with display(), administered_pool(config) as pool:
        admin = pool.connection
        ours = accounts.from_elsewhere(pool)
        ours = _connection_at(arguments.url, ours, admin) if arguments.url else ours
        if ours.is_in_the_clear:
            raise ConfigError(
                f"the token would be for {ours.url}, and {ONLY_TLS}\nPut `cloud-agents gateway` in "
                "front of this CouchDB and invite on its machine, or give --url."
            )
        login = accounts.login_of(admin.pool, arguments.name)
        ours = ours.model_copy(update={"user": login, "ca": ca or ours.ca})
        if target and _keeps_a_good_token(target, admin, ours):
            log.info("%s already holds a good token for %s.", target, arguments.name)
            return
        invited = accounts.invite(pool, arguments.name, ours)
        if is_loopback(invited.url):
            how = "first start `cloud-agents pool --listen 0.0.0.0`, or train with open_to_lan=true"
            how = how if admin.private else "have the pool listen on 0.0.0.0"
            log.warning(
                "The token's address, %s, works only on this machine. "
                "For others, %s. Behind a proxy of your own, give --url.",
                invited.url,
                how,
            )
        if admin.tensors and not tiers_of(Path(admin.tensors)):
            log.info("While tensors are in %s, its agents need --tensor-store.", admin.tensors)
        if target is None:
            print(token := invited.token())
            if sys.stdout.isatty():
                print(
                    f"\nOn the other machine, run this line:\n\ncloud-agents agent --join {token}"
                )
                print("\nIn a fresh copy of the project, `agents/join TOKEN` installs too.")
            return
        try:
            write_secret(target, invited.token() + "\n")
        except OSError as error:
            accounts.revoke(pool, arguments.name)
            raise ConfigError(f"--to: cannot write {target}: {error.strerror}") from None


def _connection_at(url: str, ours: Connection, admin: Connection) -> Connection:
    """Another port than the gateway's is that of a proxy, which has a certificate of its own."""
    moved = ours.at(url)
    is_a_proxy = not admin.is_standing and urlsplit(moved.url).port != urlsplit(ours.url).port
    own = admin.ca if not admin.lan_url else None  # That of COUCHDB_CA_FILE, if any.
    return moved.model_copy(update={"ca": own}) if is_a_proxy else moved


def _keeps_a_good_token(path: Path, admin: Connection, ours: Connection) -> bool:
    """Say whether it does. One that does not may be replaced only if this pool has revoked it."""
    if not os.path.lexists(path):
        return False
    try:
        held = Connection.from_token(path.read_text("utf-8"))
    except (CloudAgentsError, OSError, ValueError):
        held = None
    refusal = ConfigError(f"--to: {path} holds something else. Name a new file.")
    if held is None or held.user != ours.user:
        raise refusal
    with closing(Pool.open(held.model_copy(update={"url": admin.url, "ca": admin.ca}))) as pool:
        try:
            pool.roles()
        except LoginError:
            is_this_pools = held.ca == ours.ca and (held.ca or held.url == ours.url)
            if not (is_this_pools or held.is_in_the_clear):
                raise refusal from None
            return False
    if held.is_in_the_clear:  # Its login is good, so it only needs the address with TLS.
        write_secret(path, ours.model_copy(update={"password": held.password}).token() + "\n")
    return True
