"""What the engine needs to know of an objective."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from cloud_agents.engine.batch import Padded, TokenRow
from cloud_agents.engine.network import Network


class Loss(Protocol):
    """A loss is a sum over rows and a divisor, so that any split of a batch gives the same mean.

    `rows_together` neighbours make one example, and no job or micro-batch may separate them.
    """

    rows_together: int

    def divisor(self, rows: Sequence[TokenRow]) -> int:
        """Return what these rows add to the number by which the step's sums are divided."""

    def sums(
        self,
        network: Network,
        batch: Padded,
        embedded: Tensor | None,
        *,
        with_heads: bool,
        with_router: bool,
    ) -> dict[str, Tensor]:
        """Return `loss`, and any further losses by name, each summed over the batch."""
