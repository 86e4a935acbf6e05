"""Bringing a copy of the weights to any published version, by the fewest bytes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

from cloud_agents.errors import BadResultError, MissingError
from cloud_agents.jobs import Manifest, Params
from cloud_agents.tensor_ops import Vector
from cloud_agents.transport.tensors import OnProgress, Tensors
from cloud_agents.transport.vectors import CodedVector, hash_of

Lookup = Callable[[int], Params]
Downloads = dict[str | None, CodedVector]
Watch = Callable[[Manifest], AbstractContextManager[OnProgress | None]]


def first_need(held: Params | None, wanted: Params) -> Manifest | None:
    """Return the one download that leads from `held` to `wanted`, if it is plain without asking."""
    if held and held.weights_hash == wanted.weights_hash:
        return None
    if wanted.update is None:
        return wanted.weights
    return wanted.update.delta if held and held.version == wanted.update.base else None


class Follower:
    """A follower knows which version its weights hold, and so what the next one needs."""

    def __init__(self, weights: Vector, watch: Watch = lambda _: nullcontext()) -> None:
        self.holds: Params | None = None
        self._weights, self._watch = weights, watch

    def download(self, tensors: Tensors, manifest: Manifest) -> CodedVector:
        """Fetch weights or a delta into the host's memory. Any thread may do so."""
        with self._watch(manifest) as progress:
            return CodedVector.fetch(tensors, manifest, len(self._weights), progress)

    def reach(
        self, wanted: Params, tensors: Tensors, lookup: Lookup, at_hand: Downloads | None = None
    ) -> int:
        """Bring the weights there, and return the bytes that it took.

        `at_hand` has downloads by their hash, and gives up those that are used.
        """
        held, self.holds = self.holds, None
        moved = 0

        def follow(deltas: list[Manifest], full_state: Manifest | None = None) -> None:
            nonlocal moved
            for manifest in filter(None, [full_state, *reversed(deltas)]):
                coded = (at_hand or {}).pop(manifest.hash, None) or self.download(tensors, manifest)
                coded.decode_into(self._weights, add=manifest is not full_state)
                coded.buffer.release()
                moved += manifest.size
            if deltas and hash_of(self._weights) != wanted.weights_hash:
                raise BadResultError(f"the updates do not lead to version {wanted.version}")
            self.holds = wanted

        # The older deltas may have been dropped. The full state of an open job never is.
        with suppress(MissingError, BadResultError):
            if held and (deltas := _cheapest_deltas(held, wanted, lookup)) is not None:
                follow(deltas)
        if self.holds is None:
            follow(_since_full_state(wanted, lookup), wanted.weights)
        return moved


def _history(version: Params, lookup: Lookup) -> Iterator[tuple[Params, list[Manifest]]]:
    """Yield the version and those before it, each with the deltas after it, newest first."""
    deltas: list[Manifest] = []
    yield version, deltas
    while (update := version.update) and update.base < version.version:
        version, deltas = lookup(update.base), [*deltas, update.delta]
        yield version, deltas


def _cheapest_deltas(held: Params, wanted: Params, lookup: Lookup) -> list[Manifest] | None:
    """Return the deltas from the held version, unless starting from the full state costs less."""
    full_price = float("inf")
    for version, deltas in _history(wanted, lambda n: held if n == held.version else lookup(n)):
        price = sum(delta.size for delta in deltas)
        if version.weights_hash == held.weights_hash:
            return deltas
        if version.weights_hash == wanted.weights.hash:
            full_price = price + wanted.weights.size
        if version.version <= held.version or price >= full_price:
            break
    return None


def _since_full_state(wanted: Params, lookup: Lookup) -> list[Manifest]:
    for version, deltas in _history(wanted, lookup):
        if version.weights_hash == wanted.weights.hash:
            return deltas
    raise BadResultError(f"no full state leads to version {wanted.version}")
