"""An open pool: its documents, its tensor stores, and the names of its databases."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cloud_agents.errors import (
    ConfigError,
    ForbiddenError,
    LoginError,
    MissingError,
    UnavailableError,
)
from cloud_agents.jobs import TensorStoreKind
from cloud_agents.pool.connection import SQLITE, Connection
from cloud_agents.pool.couch import CouchDocuments
from cloud_agents.pool.documents import Documents
from cloud_agents.pool.http import Server
from cloud_agents.pool.sqlite import SqliteDocuments
from cloud_agents.transport.chunks import AttachmentChunks, Chunks, FolderChunks


@dataclass(frozen=True)
class Pool:
    name: str
    login: str
    documents: Documents
    tensor_stores: dict[TensorStoreKind, Chunks]

    @classmethod
    def open(cls, connection: Connection) -> Self:
        stores: dict[TensorStoreKind, Chunks] = {}
        if connection.tensors and connection.tensors.startswith("s3://"):
            stores["s3"] = _bucket(connection.tensors)
        elif connection.tensors:
            stores["folder"] = FolderChunks(Path(connection.tensors))
        documents: Documents
        if connection.url.startswith(SQLITE):
            documents = SqliteDocuments(connection.url.removeprefix(SQLITE))
        else:
            server = Server(connection.url, connection.user, connection.password, connection.ca)
            documents = CouchDocuments(server, connection.pool, private=connection.private)
            stores["couchdb"] = AttachmentChunks(documents)
        return cls(connection.pool, connection.user or "local", documents, stores)

    @property
    def tensor_store(self) -> TensorStoreKind:
        """The kind that a coordinator uses: a folder or a bucket wherever one was named."""
        return next(iter(self.tensor_stores))

    def chunks(self, kind: TensorStoreKind) -> Chunks:
        if kind not in self.tensor_stores:
            raise ConfigError(
                f"the run keeps its tensors in a store of the kind {kind}. Say where this machine "
                "finds it with --tensor-store, or train with tensor_store=couchdb."
            )
        return self.tensor_stores[kind]

    def roles(self) -> list[str]:
        """What the login is to the server. Whoever can open an SQLite file is its admin."""
        if not isinstance(self.documents, CouchDocuments):
            return ["_admin"]
        try:
            return list(self.documents.server.json("GET", "_session")["userCtx"]["roles"])
        except (UnavailableError, MissingError) as error:
            raise UnavailableError(f"{error}.\nCheck COUCHDB_URL, and that it runs.") from None
        except (ForbiddenError, KeyError, TypeError):
            return []

    def require_admin(self) -> None:
        """A coordinator makes and drops databases, which CouchDB lets only an admin do."""
        if "_admin" not in self.roles():
            raise LoginError(
                "this needs an admin's login to CouchDB. Set COUCHDB_USER and COUCHDB_PASSWORD."
            )

    def link_to_jobs(self, database: str) -> str | None:
        """Their page in Fauxton."""
        if not isinstance(self.documents, CouchDocuments):
            return None
        return f"{self.documents.server.url}/_utils/#database/{database}/_design/jobs/_view/by_step"

    def close(self) -> None:
        self.documents.close()

    def run_prefix(self, run_id: str) -> str:
        return f"{self.name}-{run_id}-"

    def jobs_database(self, run_id: str, term: int) -> str:
        return f"{self.run_prefix(run_id)}term{term}-jobs"

    def area(self, run_id: str, term: int, label: str) -> str:
        return f"{self.run_prefix(run_id)}term{term}-tensors-{label}"

    def term_of_area(self, name: str) -> int | None:
        match = re.fullmatch(rf"{self.name}-[0-9a-f]+-term(\d+)-tensors-\w+", name)
        return int(match[1]) if match else None


def _bucket(url: str) -> Chunks:
    try:
        from cloud_agents.transport.s3 import S3Chunks
    except ModuleNotFoundError:
        raise ConfigError(f"{url} needs the s3 extra. Run: pip install obstore") from None
    return S3Chunks(url)
