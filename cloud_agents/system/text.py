"""Reads text however it was saved: UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""

import codecs
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from itertools import filterfalse, islice
from typing import IO

import charset_normalizer

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # What a terminal would obey.

_BLOCK_BYTES = 4096
_SAMPLE_BLOCKS = 64
_REMEDY = "Save it as UTF-8."
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"%PDF-", b"PAR1")
_MARK = re.compile(rb"\xef\xbb\xbf|\xff\xfe(\0\0)?|(\0\0)?\xfe\xff")
_FOREIGN_WORD = re.compile(rb"[\x80-\x9f\xa1-\xff]{4,}")


class NotTextError(ValueError):
    """The bytes cannot be decoded. The message continues a sentence that names the file."""


def open_text(stream: IO[bytes], encoding: str | None = None) -> io.TextIOWrapper:
    """Opens a seekable stream as text with Unix line ends. It is checked first: no read fails.

    A byte-order mark beats the `encoding` that the caller names.
    """
    sample = _sample(stream)
    if sample.startswith(_ARCHIVES):
        raise NotTextError(f"is not a text file. Check its extension, or export it. {_REMEDY}")
    if encoding is None or _MARK.match(sample):
        allowed = _allowed(sample)
        # Any finite threshold refuses some valid text, such as emoji, code, or a lone "€".
        match = charset_normalizer.from_bytes(
            sample, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False
        ).best()
        # A sample with no match is damaged or ends inside a character. The check tells which.
        encoding = (match.encoding if match else allowed[0]).replace("utf_8", "utf_8_sig")
    _check(stream, encoding)
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding=encoding, newline=None)


def decode(data: bytes) -> str:
    return open_text(io.BytesIO(data)).read()


def normalise(text: str) -> str:
    """Spell line ends and letters with accents in one way, since systems differ in them."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def shared_start(part: str, text: str) -> int:
    """Return how many characters the two have in common before they first differ."""
    if text.startswith(part):
        return len(part)
    pairs = enumerate(zip(part, text, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), len(text))


def _sample(stream: IO[bytes]) -> bytes:
    """Returns the byte-order mark, or else the head and the first blocks that are not ASCII."""
    blocks = _blocks(stream)
    head = next(blocks, b"")
    if mark := _MARK.match(head):
        return mark[0]
    return b"".join([head, *islice(filterfalse(bytes.isascii, blocks), _SAMPLE_BLOCKS)])


def _allowed(sample: bytes) -> list[str]:
    """Lists the encodings that the library may choose from.

    Nearly any bytes decode as UTF-16 and as Windows-1252. Given both freely, it reads some
    English as Chinese, and damaged UTF-8 or Russian as accented Latin letters.
    """
    if _MARK.match(sample):
        return ["utf_8", "utf_16", "utf_32"]
    head = sample[:_BLOCK_BYTES]
    zeros = head[::2].count(0) - head[1::2].count(0)
    if abs(zeros) * 8 > len(head):
        return ["utf_16_be" if zeros > 0 else "utf_16_le"]
    beyond_ascii = len(sample) - len(sample.decode("ascii", "ignore"))
    not_utf8 = len(sample) - len(sample.decode("utf-8", "ignore").encode())
    in_foreign_words = sum(map(len, _FOREIGN_WORD.findall(sample)))
    is_western = not_utf8 * 2 > beyond_ascii > in_foreign_words * 2
    return ["utf_8", "cp1252"] if is_western else ["utf_8"]


def _check(stream: IO[bytes], encoding: str) -> None:
    """Decodes the whole stream strictly, since damage may lie beyond the sample."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in _blocks(stream):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise NotTextError(
            f"is damaged at line {line}, or has an unknown encoding. {_REMEDY}"
        ) from None


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    stream.seek(0)
    while block := stream.read(_BLOCK_BYTES):
        yield block
