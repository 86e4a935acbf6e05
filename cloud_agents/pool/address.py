"""Where a pool listens, and by which names others reach it."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from cloud_agents.errors import ConfigError
from cloud_agents.system.files import VersionedRecord, read_versioned

LOOPBACK, PORT = "127.0.0.1", 6984
ADDRESS, AUTHORITY = "address.json", "authority.crt"
MAX_URLS = 4


class Address(VersionedRecord):
    """These are the flags of `pool` and `gateway`. A standing pool keeps them in a file."""

    format: int = 1
    listen: str = LOOPBACK
    port: int = PORT
    url: str | None = None
    cert: Path | None = None
    key: Path | None = None
    ca_file: Path | None = None

    @classmethod
    def read(cls, folder: Path) -> "Address":
        remedy = "is damaged. Delete it, and give the pool its flags again."
        return read_versioned(cls, folder / ADDRESS, remedy) or cls()

    def urls(self) -> list[str]:
        """Return the addresses for other machines, which try them in turn. Loopback has none."""
        if self.url or self.listen == LOOPBACK:
            return [self.url] if self.url else []
        hosts = [self.listen]
        if self._ip.is_unspecified:
            hosts = [*_own_addresses()[: MAX_URLS - 1], socket.gethostname()]
        return [f"https://{f'[{host}]' if ':' in host else host}:{self.port}" for host in hosts]

    def hosts(self) -> list[str]:
        named = (urlsplit(url).hostname or "" for url in self.urls())
        return ["localhost", LOOPBACK, socket.gethostname(), *named]

    def flags(self) -> list[str]:
        given = self.model_dump(exclude={"format"}, exclude_none=True)
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]

    def bind(self) -> list[socket.socket]:
        """Listen at the address, and on loopback too, for this machine's own commands."""
        everywhere, is_v6 = self._ip.is_unspecified, self._ip.version == 6
        sockets: list[socket.socket] = []
        try:
            family = socket.AF_INET6 if is_v6 else socket.AF_INET
            both = everywhere and is_v6
            place = self.listen, self.port
            sockets.append(
                socket.create_server(place, family=family, backlog=1024, dualstack_ipv6=both)
            )
            if not everywhere and self.listen != LOOPBACK:
                with suppress(OSError):  # The user's own CouchDB may have the port there.
                    sockets.append(socket.create_server((LOOPBACK, self.port)))
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot listen on {self.listen}, port {self.port}: {error}. "
                "Give another --listen or --port."
            ) from None
        return sockets

    @property
    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        try:
            return ipaddress.ip_address(socket.getaddrinfo(self.listen, None)[0][4][0])
        except (OSError, ValueError):
            raise ConfigError("--listen takes an address of this machine, or 0.0.0.0") from None


def _own_addresses() -> list[str]:
    up = {name for name, link in psutil.net_if_stats().items() if link.isup and name != "lo"}
    found = (each for name, own in psutil.net_if_addrs().items() if name in up for each in own)
    addresses = (ipaddress.ip_address(e.address) for e in found if e.family == socket.AF_INET)
    return [str(each) for each in addresses if not (each.is_loopback or each.is_link_local)]
