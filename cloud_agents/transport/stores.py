"""Which tensor store a run takes, and how this machine reaches the one that a leader names."""

from pathlib import Path

from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Leader, TensorStoreKind
from cloud_agents.pool.couch import CouchDocuments
from cloud_agents.pool.http import Server
from cloud_agents.pool.pool import Pool
from cloud_agents.pool.responses import BYTES, Response
from cloud_agents.transport.chunks import GATEWAY_PATH, Blob, Chunks
from cloud_agents.transport.mapped import MappedStore
from cloud_agents.transport.objects import Attachments, Folder, ObjectChunks
from cloud_agents.transport.store_folder import tiers_of


class GatewayChunks:
    """This is the mapped store of the pool's machine, as everyone else reaches it."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def create_area(self, area: str) -> None:
        self._server.json("PUT", GATEWAY_PATH, area, has="ok")

    def drop_area(self, area: str) -> None:
        self._server.json("DELETE", GATEWAY_PATH, area, has="ok")

    def areas(self, prefix: str) -> list[str]:
        return self._server.rows("GET", GATEWAY_PATH, "_areas", params={"prefix": prefix})

    def put(self, blob: Blob, index: int, data: memoryview) -> None:
        self._request("PUT", blob, index, content=data).json("ok")

    def get(self, blob: Blob, index: int, into: memoryview) -> None:
        self._request("GET", blob, index, into=into)

    def _request(self, method: str, blob: Blob, index: int, **body: memoryview) -> Response:
        path = GATEWAY_PATH, blob.area, blob.name, str(index)
        shape = {"size": blob.size, "chunk_bytes": blob.chunk_bytes}
        query = shape | {"recurring": int(blob.recurring)}
        return self._server.request(method, *path, params=query, kind=BYTES, **body)


def reachable_stores(pool: Pool) -> dict[TensorStoreKind, Chunks]:
    """Return the stores that this machine has, best first: a named one beats the pool's own."""
    stores: dict[TensorStoreKind, Chunks] = {}
    named, documents = pool.connection.tensors, pool.documents
    if named and named.startswith("s3://"):
        stores["s3"] = _bucket(named)
    elif named and tiers_of(Path(named)):
        stores["mapped"] = MappedStore(Path(named))
    elif named:
        stores["folder"] = ObjectChunks(Folder(Path(named)))
    if isinstance(documents, CouchDocuments):
        if documents.server.ask_gateway(GATEWAY_PATH, "gateway"):
            stores["gateway"] = GatewayChunks(documents.server)
        stores["couchdb"] = ObjectChunks(Attachments(documents))
    return stores


def choose_store(pool: Pool, setting: str) -> tuple[TensorStoreKind, Chunks]:
    """Return the store that a coordinator takes for the setting `tensor_store`."""
    stores = reachable_stores(pool)
    kind = "couchdb" if setting == "couchdb" else next(iter(stores))
    return kind, stores[kind]


def open_store(pool: Pool, leader: Leader) -> Chunks:
    """Return the leader's store. Only where the leader maps it may an agent do so too."""
    stores, kind = reachable_stores(pool), leader.tensor_store
    if kind == "mapped" and kind not in stores:
        kind = "gateway"
    if kind in stores:
        return stores[kind]
    if kind == "gateway" and leader.gateway_url:
        raise ConfigError(
            f"{pool.connection.url} is CouchDB itself, and the run's tensors are behind its "
            f"gateway. Use the address {leader.gateway_url}, as in a new join token."
        )
    raise ConfigError(
        f"the run keeps its tensors in a store of the kind {leader.tensor_store}. Say where this "
        "machine finds it with --tensor-store, or train with tensor_store=couchdb."
    )


def _bucket(url: str) -> Chunks:
    try:
        from cloud_agents.transport.s3 import Bucket
    except ModuleNotFoundError:
        raise ConfigError(f"{url} needs the s3 extra. Run: pip install obstore") from None
    return ObjectChunks(Bucket(url))
