"""The tools of config/grpo-tools.yaml, and a reward. They have the form that TRL's have."""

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


def calls_well(completions: list[list[dict[str, str]]], **columns: object) -> list[float]:
    """Give half for one call that returns a number. That is a first step towards the answer."""
    results = [[m["content"] for m in messages if m["role"] == "tool"] for messages in completions]
    return [0.5 * (len(own) == 1 and own[0].isdigit()) for own in results]
