"""The text of PDF, HTML, Word and reStructuredText files, as MarkItDown gives it.

Its converters are called on bytes, so it guesses no type and follows no address.
"""

import io
import logging
import os
from collections.abc import Iterator
from typing import IO, Any

from cloud_agents.data.readers.record import ReadContext
from cloud_agents.data.readers.streams import read_text
from cloud_agents.errors import ConfigError
from cloud_agents.system.text import NotTextError, open_text

# Word keeps a file with a password in this older container.
LOCKED_WORD = b"\xd0\xcf\x11\xe0", "EncryptedPackage".encode("utf-16-le")
AS_TYPED = {"strip": ["a", "img"], "escape_underscores": False, "escape_asterisks": False}
WESTERN = ("iso-8859-1", "latin1", "us-ascii")  # A browser reads these as Windows-1252.


def read_document(stream: IO[bytes], kind: str, reading: ReadContext) -> Iterator[str]:
    """Yield its text in pieces. One that gives none is noted, and does not stop the others."""
    reading.notes.newly_read["documents in a folder, which it skipped"] = 4
    if kind == "rst":  # It is text as it stands, as Markdown is.
        return read_text(stream, reading.encoding)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # MarkItDown imports ONNX Runtime, which calls home.
    logging.getLogger("pdfminer").setLevel(logging.ERROR)
    text, content = "", stream.read()
    try:
        text = _converted(content, kind, reading.encoding).replace("\f", "\n").strip()
        problem = None if text else "having no text (if it is a scan, run OCR on it first)"
    except (MemoryError, NotTextError):
        raise
    except Exception as error:  # Each format's parser has errors of its own.
        problem = _problem(error, content, reading.name)
    if problem:
        reading.notes.remark(f"skipped, {problem}")
    return read_text(io.BytesIO(text.encode(errors="replace")), "utf-8")


def _converted(content: bytes, kind: str, encoding: str | None) -> str:
    from bs4.dammit import EncodingDetector
    from markitdown import StreamInfo, converters

    if kind == "html":
        declared = EncodingDetector.find_declared_encoding(content, is_html=True) or "utf"
        own = None if declared.startswith("utf") or declared in WESTERN else declared
        content = open_text(io.BytesIO(content), encoding or own).read().encode()
    converter: Any = {
        "pdf": converters.PdfConverter,
        "html": converters.HtmlConverter,
        "word": converters.DocxConverter,
    }[kind]
    return str(converter().convert(io.BytesIO(content), StreamInfo(), **AS_TYPED).markdown)


def _problem(error: Exception, content: bytes, name: str) -> str:
    kind = type(error).__name__
    if isinstance(error, ImportError) or kind == "MissingDependencyException":
        raise ConfigError(
            f"{name} is a document. To read it, run  pip install 'cloud-agents[documents]'"
        )
    if "Password" in kind or "Encryption" in kind or all(each in content for each in LOCKED_WORD):
        return "being locked (save a copy without a password)"
    if "Limit" in kind:
        return f"being too large: {error} (split it)"
    return f"being damaged, or of another format than its name says ({kind})"
