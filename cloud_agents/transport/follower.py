"""Bringing a copy of the weights to any published version, by the fewest bytes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress

from cloud_agents.errors import BadResultError, MissingError
from cloud_agents.jobs import Manifest, Params
from cloud_agents.tensor_ops import Vector
from cloud_agents.transport.tensors import OnProgress, Tensors
from cloud_agents.transport.vectors import Code, hash_of, receive, size_of

Lookup = Callable[[int], Params]
Watch = Callable[[Manifest], AbstractContextManager[OnProgress | None]]


def first_need(held: Params | None, wanted: Params) -> Manifest | None:
    """The one download that leads from `held` to `wanted`, if it is plain without asking."""
    if held and held.weights_hash == wanted.weights_hash:
        return None
    if wanted.update is None:
        return wanted.weights
    return wanted.update.delta if held and held.version == wanted.update.base else None


class Follower:
    def __init__(self, weights: Vector, watch: Watch = lambda _: nullcontext()) -> None:
        self.holds: Params | None = None
        self._weights, self._watch = weights, watch

    def reach(
        self, wanted: Params, tensors: Tensors, lookup: Lookup, at_hand: Mapping[str, Code] = {}
    ) -> int:
        """Returns the bytes that it took. `at_hand` has downloads by their hash."""
        held, self.holds = self.holds, None
        moved = 0

        def take(manifest: Manifest, *, add: bool) -> None:
            nonlocal moved
            code = at_hand.get(manifest.hash)
            with self._watch(manifest) as progress:
                receive(tensors, manifest, self._weights, progress, add=add, code=code)
            moved += size_of(manifest)

        def follow(deltas: list[Manifest]) -> None:
            for delta in reversed(deltas):
                take(delta, add=True)
            if deltas and hash_of(self._weights) != wanted.weights_hash:
                raise BadResultError(f"the updates do not lead to version {wanted.version}")

        # The older deltas may have been dropped. The full state of an open job never is.
        with suppress(MissingError, BadResultError):
            if held and (deltas := _shortcut(held, wanted, lookup)) is not None:
                follow(deltas)
                self.holds = wanted
        if self.holds is None:
            deltas = _since_full_state(wanted, lookup)
            take(wanted.weights, add=False)
            follow(deltas)
            self.holds = wanted
        return moved


def _history(version: Params, lookup: Lookup) -> Iterator[tuple[Params, list[Manifest]]]:
    """The version and those before it, each with the deltas that come after it, newest first."""
    deltas: list[Manifest] = []
    yield version, deltas
    while (update := version.update) and update.base < version.version:
        version, deltas = lookup(update.base), [*deltas, update.delta]
        yield version, deltas


def _shortcut(held: Params, wanted: Params, lookup: Lookup) -> list[Manifest] | None:
    """The deltas from the held version, unless starting from the full state costs less."""
    full_price = float("inf")
    for version, deltas in _history(wanted, lambda n: held if n == held.version else lookup(n)):
        price = sum(map(size_of, deltas))
        if version.weights_hash == held.weights_hash:
            return deltas
        if version.weights_hash == wanted.weights.hash:
            full_price = price + size_of(wanted.weights)
        if version.version <= held.version or price >= full_price:
            break
    return None


def _since_full_state(wanted: Params, lookup: Lookup) -> list[Manifest]:
    for version, deltas in _history(wanted, lookup):
        if version.weights_hash == wanted.weights.hash:
            return deltas
    raise BadResultError(f"no full state leads to version {wanted.version}")
