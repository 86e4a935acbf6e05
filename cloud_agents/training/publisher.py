"""Putting each version of the weights where agents find it, in full or as a delta."""

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.jobs import Params, Update
from cloud_agents.tensor_ops import Flat
from cloud_agents.training.areas import Areas
from cloud_agents.training.weights import Model
from cloud_agents.transport.vectors import Parcel, hash_of


class Publisher:
    """Each area begins with a full state, so that a job needs nothing from outside its own."""

    def __init__(self, client: CouchDBClient, model: Model, areas: Areas) -> None:
        self._client, self._model, self._areas = client, model, areas
        self._last: Params | None = None

    def in_full(self, version: int, weights: Flat, *, alone: bool = False) -> Params:
        area = self._areas.for_version(alone=alone)
        self._last = self._client.store_model_state(version, weights, area, with_next_jobs=True)
        return self._last

    def current(self, version: int) -> Params:
        model, last = self._model, self._last
        if last is None or model.delta is None:
            return self.in_full(version, model.current)
        area, full = self._areas.for_version(), last.weights
        parcel, model.delta = Parcel(model.current, model.codec, model.delta), None
        delta = parcel.send(self._client.tensors, area, f"delta-{version:09}")
        if area != full.area:
            full = self._client.store_weights(version, model.current, area)
        update = Update(base=last.version, delta=delta, hash=hash_of(model.current))
        self._last = Params(version=version, weights=full, update=update)
        self._client.announce_version(self._last)
        return self._last
