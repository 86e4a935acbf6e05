"""The tools of config/grpo-tools.yaml. They have the form that TRL's have."""

from zlib import crc32


def stock(item: str) -> int:
    """Count an item.

    Args:
        item: Its name.
    """
    return crc32(item.encode()) % 90 + 10


def price(item: str) -> int:
    """Give an item's price.

    Args:
        item: Its name.
    """
    return crc32(item.encode()) // 90 % 90 + 10
