"""Reads text however it was saved: UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator
from typing import IO

WINDOWS = "cp1252"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # What a terminal would obey.

_BLOCK_BYTES = 1 << 18
_REMEDY = "Save it as UTF-8."
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"%PDF-", b"PAR1")
_ASCII = bytes(range(128))
_FOREIGN_WORD = re.compile(rb"[\x80-\x9f\xa1-\xff]{4,}")


class NotTextError(ValueError):
    """The bytes cannot be decoded. The message continues a sentence that names the file."""


def open_text(stream: IO[bytes]) -> io.TextIOWrapper:
    """A seekable stream as text with Unix line ends. It is checked first, so reads cannot fail."""
    encoding = _encoding_of(stream)
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding=encoding, newline=None)


def decode(data: bytes) -> str:
    return open_text(io.BytesIO(data)).read()


def normalise(text: str) -> str:
    """One spelling for what systems store differently: line ends, and letters with accents."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def shared_start(part: str, text: str) -> int:
    """How many characters the two have in common before they first differ."""
    if text.startswith(part):
        return len(part)
    pairs = enumerate(zip(part, text, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), len(text))


def _encoding_of(stream: IO[bytes]) -> str:
    stream.seek(0)
    head = stream.read(4096)
    if head.startswith(_ARCHIVES):
        raise NotTextError(f"is not a text file. Check its extension, or export it. {_REMEDY}")
    declared = next((name for mark, name in _MARKS if head.startswith(mark)), _bare_utf16(head))
    line = _first_bad_line(stream, declared or "utf-8")
    if line is None:
        return declared or "utf-8"
    if not declared and _looks_western(stream) and _first_bad_line(stream, WINDOWS) is None:
        return WINDOWS
    raise NotTextError(f"is damaged at line {line}, or has an unknown encoding. {_REMEDY}")


def _bare_utf16(head: bytes) -> str | None:
    """Without a mark, UTF-16 shows in the zero half of each ASCII character."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) * 8 <= len(head):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _first_bad_line(stream: IO[bytes], encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in _blocks(stream):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _looks_western(stream: IO[bytes]) -> bool:
    """Nearly any bytes decode as Windows-1252, so damaged UTF-8 and other scripts are ruled out."""
    beyond_ascii = not_utf8 = in_foreign_words = 0
    for block in _blocks(stream):
        beyond_ascii += len(block.translate(None, _ASCII))
        not_utf8 += len(block) - len(block.decode(errors="ignore").encode())
        in_foreign_words += sum(map(len, _FOREIGN_WORD.findall(block)))
    return not_utf8 * 2 > beyond_ascii > in_foreign_words * 2


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    stream.seek(0)
    while block := stream.read(_BLOCK_BYTES):
        yield block
