"""The document seam: databases of JSON documents, written by compare-and-swap."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

Json = dict[str, Any]
Rules = Literal["pool", "jobs", "tensors"]
Where = Mapping[str, Sequence[str | None]]

BEGINNING, NOW = "0", "now"
PAGE = 200


class Changes(NamedTuple):
    documents: list[Json]
    since: str


class Documents(Protocol):
    """Any call may raise `UnavailableError`, and `MissingError` if its database is gone."""

    def create_database(self, name: str, rules: Rules) -> None:
        """Make sure that it exists, with the rules for what agents may write in it."""

    def drop_database(self, name: str) -> None:
        """Make sure that it does not exist."""

    def databases(self, prefix: str) -> list[str]: ...

    def get(self, database: str, id: str) -> Json | None: ...

    def put(self, database: str, document: Json) -> str:
        """Return the new revision. `_rev` must be the stored one, or it is a `ConflictError`."""

    def add(self, database: str, documents: Sequence[Json]) -> None:
        """Create documents in one round trip. One that exists already stays as it is."""

    def last(self, database: str, prefix: str) -> Json | None:
        """Return the document whose id sorts last among those with the prefix."""

    def changes(self, database: str, since: str, timeout: float, *where: Where) -> Changes:
        """Up to `PAGE` documents changed after `since`, waiting `timeout` for the first.

        A document must fit one `where`: each of its fields has one of the values listed for it.
        Changes that fit none may make the wait longer.
        """

    def close(self) -> None: ...
