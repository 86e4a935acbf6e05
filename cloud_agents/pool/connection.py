"""How to reach a pool: from the settings, a join token or a run's private connection file."""

import base64
import re
import ssl
import zlib
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from pydantic import ConfigDict, Field

from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Name
from cloud_agents.pool.http import ONLY_TLS, is_loopback
from cloud_agents.system.files import VersionedRecord, read_versioned, write_secret
from cloud_agents.system.text import decode

FORMAT, STANDING_FORMAT = 1, 2
TOKEN_MARK = re.compile(r"ca(\d{1,4})\.")
MAX_TOKEN = 2**20
ONLY_STANDING = {"other_urls", "fauxton_url"}
SQLITE = "sqlite:"
FILE = Path("database/connection.json")
STORE = FILE.with_name("tensors")


class Connection(VersionedRecord):
    """`tensors` is the folder or bucket that this machine's owner or launcher named, if any.

    `private` marks an embedded database that listens on loopback alone. Format 2 adds a token's
    `other_urls`, and the `fauxton_url` of the standing pool, whose own `url` has TLS.
    """

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    newest = STANDING_FORMAT
    format: int = FORMAT
    url: str
    lan_url: str | None = None
    pool: Name
    user: str | None = None
    password: str | None = Field(default=None, repr=False)
    ca: str | None = Field(default=None, repr=False)
    tensors: str | None = None
    private: bool = False
    other_urls: list[str] | None = None
    fauxton_url: str | None = None

    @property
    def is_standing(self) -> bool:
        return self.fauxton_url is not None

    @property
    def is_in_the_clear(self) -> bool:
        return self.url.startswith("http:") and not is_loopback(self.url)

    @property
    def has_own_store(self) -> bool:
        """Say whether `tensors` is an embedded pool's store, wherever its folder then was."""
        return Path(self.tensors or "").parts[-2:] == STORE.parts

    def at(self, url: str) -> Self:
        """Return it with this address alone."""
        moved = self.model_copy(update={"url": split_login(url)[0], "other_urls": None})
        if moved.is_in_the_clear:
            raise ConfigError(ONLY_TLS)
        return moved

    @classmethod
    def external(cls, config: Settings) -> Self:
        url, user, password = split_login(config.couchdb_url or "")
        if config.couchdb_password:
            password = config.couchdb_password.get_secret_value()
        elif config.couchdb_password_file:
            password = _read_password(config.couchdb_password_file)
        return cls(
            url=url,
            pool=config.couchdb_database,
            user=config.couchdb_user or user,
            password=password,
            ca=read_certificate(config.couchdb_ca_file) if config.couchdb_ca_file else None,
            tensors=tensor_location(config.tensor_store),
        )

    @classmethod
    def read(cls, output_dir: Path) -> Self | None:
        remedy = "is damaged, or is not a run's. Move it away, and a run makes a new one."
        return read_versioned(cls, output_dir / FILE, remedy)

    def write(self, output_dir: Path) -> None:
        write_secret(
            output_dir / FILE,
            self.model_dump_json(indent=2, exclude=set() if self.is_standing else ONLY_STANDING),
        )

    @classmethod
    def from_token(cls, token: str) -> Self:
        text = "".join(token.split())
        if (mark := TOKEN_MARK.match(text)) and int(mark[1]) > cls.newest:
            raise ConfigError(f"the join token has format {mark[1]}: upgrade cloud-agents")
        try:
            if not mark:
                raise ValueError
            packed = base64.urlsafe_b64decode(text[mark.end() :] + "==")
            found = cls.model_validate_json(zlib.decompressobj().decompress(packed, MAX_TOKEN))
        except (ValueError, zlib.error):
            raise ConfigError(
                "the join token is not whole. It is one line that begins with ca1. or ca2., "
                "as `cloud-agents invite NAME` prints it."
            ) from None
        # Somebody else made the token, so it names no file on this machine.
        url, *others = (split_login(each)[0] for each in (found.url, *(found.other_urls or ())))
        return found.model_copy(update={"url": url, "other_urls": others or None, "tensors": None})

    def token(self) -> str:
        text = self.model_dump_json(
            exclude={"tensors", "private", "fauxton_url"}, exclude_none=True
        )
        packed = base64.urlsafe_b64encode(zlib.compress(text.encode()))
        return f"ca{self.format}." + packed.decode().rstrip("=")


def _read_password(path: Path) -> str:
    try:
        return decode(path.read_bytes()).rstrip("\r\n")
    except OSError as error:
        raise ConfigError(f"couchdb_password_file: cannot read {path}: {error.strerror}") from None


def split_login(url: str) -> tuple[str, str | None, str | None]:
    """Take any login out of an address, so that the address is safe to print."""
    try:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
        if "@" in parts.path + parts.query + parts.fragment:
            raise ValueError
    except ValueError:
        raise ConfigError(
            "the database's address is not like http://host:5984. Check COUCHDB_URL, "
            "and give the login in COUCHDB_USER and COUCHDB_PASSWORD."
        ) from None
    bare = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    user, password = (unquote(part) if part else None for part in (parts.username, parts.password))
    return bare, user, password


def tensor_location(setting: str) -> str | None:
    if setting in ("auto", "couchdb"):
        return None
    if setting.startswith("s3://"):
        return setting
    if "://" in setting:
        raise ConfigError("tensor_store must be auto, couchdb, a folder or s3://BUCKET/PREFIX")
    return str(Path(setting).expanduser().resolve())


def read_certificate(path: Path) -> str:
    try:
        certificate = path.read_text("utf-8-sig")
        ssl.create_default_context(cadata=certificate)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{path} is no PEM certificate ({error})") from None
    return certificate
