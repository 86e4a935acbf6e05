"""Files that are one long sequence, of text or of tokens, read in pieces."""

import re
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from cloud_agents.errors import DataError
from cloud_agents.system.text import normalise, open_text

_PIECE_CHARACTERS = 1 << 14
_BLOCK_BYTES = 1 << 19
# No tokenizer joins a letter to the space after it. Scripts without spaces have punctuation.
_LAST_WORD_ENDS = (
    re.compile(r"(?s).*\w(?= )"),
    re.compile(r"(?s).*\w(?=[.,;!?\u3001\u3002\uff0c])"),
    re.compile(r"(?s).*\S(?=\s)"),
)


def read_text(stream: IO[bytes], encoding: str | None) -> Iterator[str]:
    """Pieces that end where a token ends. However the file ends, the text ends with one newline."""
    text, held, is_empty = open_text(stream, encoding), "", True
    while block := text.read(_PIECE_CHARACTERS):
        if held:
            cut = _last_word_end(held)
            yield normalise(held[:cut])
            held, is_empty = held[cut:], False
        held += block
    if held.strip() or not is_empty:
        yield normalise(held.rstrip()) + "\n"


def _last_word_end(text: str) -> int:
    matches = (pattern.match(text) for pattern in _LAST_WORD_ENDS)
    return next((match.end() for match in matches if match), len(text))


def read_tokens(stream: IO[bytes], name: str) -> Iterator[NDArray[np.int32]]:
    while block := stream.read(_BLOCK_BYTES):
        if len(block) % 2:
            raise DataError(
                f"{name} has an odd number of bytes, so it is not a file of uint16 tokens. "
                "Write it with  array.astype('uint16').tofile(path)"
            )
        yield np.frombuffer(block, dtype="<u2").astype(np.int32)
