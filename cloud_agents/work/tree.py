"""The fixed tree in which a request's leaves are added. A node is a range of leaves.

A sum's bits depend on its order. This order is the same whoever computes which node.
"""

import math


def halves(node: range) -> tuple[range, range]:
    """Split a node at the largest power of two below its number of leaves."""
    middle = 1 << (len(node) - 1).bit_length() - 1
    return node[:middle], node[middle:]


def contains(node: range, other: range) -> bool:
    return node.start <= other.start and other.stop <= node.stop


def level_of(root: range, count: int) -> list[range]:
    """Return the nodes of the first depth that has room for so many."""
    if count <= 1 or len(root) == 1:
        return [root]
    return [node for half in halves(root) for node in level_of(half, math.ceil(count / 2))]
