"""Objects in an S3 bucket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore import exceptions
from obstore.store import S3Store

from cloud_agents.errors import (
    BadResultError,
    ConfigError,
    ForbiddenError,
    MissingError,
    UnavailableError,
)

# Without one of these, obstore would ask a cloud's metadata address for a login.
LOGINS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_METADATA_ENDPOINT",
)


class Bucket:
    """A bucket has no folders, so an area exists for as long as its marker does."""

    def __init__(self, url: str) -> None:
        if not any(map(os.environ.get, LOGINS)):
            raise ConfigError(
                f"{url} needs a login. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for "
                "an instance's role, AWS_METADATA_ENDPOINT."
            )
        self._url = url
        try:
            self._bucket = S3Store.from_url(
                url,
                client_options={"allow_http": True, "timeout": timedelta(minutes=5)},
                retry_config={"max_retries": 0},
            )
        except (exceptions.BaseError, ValueError) as error:
            raise ConfigError(f"tensor_store: cannot use {url}: {_first_line(error)}") from None

    def create_area(self, area: str) -> None:
        with self._translated():
            self._bucket.put(f"areas/{area}", b"")

    def drop_area(self, area: str) -> None:
        # Chunks go before the marker, lest a crash hide them, and after it, lest one came between.
        self._empty(area)
        with suppress(MissingError), self._translated():
            self._bucket.delete(f"areas/{area}")
        self._empty(area)

    def areas(self, prefix: str) -> list[str]:
        names = (path.removeprefix("areas/") for path in self._paths("areas"))
        return sorted(name for name in names if name.startswith(prefix))

    def put(self, area: str, name: str, data: bytes) -> None:
        with self._translated():
            self._bucket.put(f"chunks/{area}/{name}", data, use_multipart=False)
            try:
                self._bucket.head(f"areas/{area}")
            except FileNotFoundError:
                self._bucket.delete(f"chunks/{area}/{name}")
                raise

    def get(self, area: str, name: str, limit: int) -> bytes:
        with self._translated():
            reply = self._bucket.get(f"chunks/{area}/{name}")
            if reply.meta["size"] > limit:
                raise BadResultError(f"the chunk {name} is larger than {limit} bytes")
            return bytes(reply.bytes())

    def _empty(self, area: str) -> None:
        if paths := self._paths(f"chunks/{area}"):
            with suppress(MissingError), self._translated():
                self._bucket.delete(paths)

    def _paths(self, folder: str) -> list[str]:
        with self._translated():
            return [found["path"] for page in self._bucket.list(folder) for found in page]

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, exceptions.BaseError) as error:
            text = f"{self._url}: {_first_line(error)}"
            if "NoSuchBucket" in str(error):
                raise ConfigError(f"tensor_store: there is no bucket for {self._url}") from None
            if isinstance(error, FileNotFoundError):
                raise MissingError(text) from None
            if "403 Forbidden" in str(error) or "401 Unauthorized" in str(error):
                raise ForbiddenError(f"{self._url} refuses the login in AWS_*") from None
            raise UnavailableError(f"cannot use {text}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
