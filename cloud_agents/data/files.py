"""A data file: its format, its content's hash, and how far it has been read."""

import gzip
import hashlib
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, cast

from cloud_agents.data.readers.delimited import read_delimited
from cloud_agents.data.readers.json_rows import read_json
from cloud_agents.data.readers.parquet import read_parquet
from cloud_agents.data.readers.record import RawRow, ReadContext
from cloud_agents.data.readers.workbook import read_workbook
from cloud_agents.errors import DataError
from cloud_agents.system.text import NotTextError, open_text

Format = Literal[
    "text", "tokens", "json", "delimited", "workbook", "parquet", "pdf", "html", "word", "rst"
]
DOCUMENTS = ("pdf", "html", "word", "rst")

EXTENSIONS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "delimited"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
    ".parquet": "parquet",
    ".bin": "tokens",
    ".pdf": "pdf",
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".docx": "word",
    ".rst": "rst",
}
_ROW_READERS = {
    "json": read_json,
    "delimited": read_delimited,
    "workbook": read_workbook,
    "parquet": read_parquet,
}


def format_of(path: Path) -> Format | None:
    return EXTENSIONS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def stamp_of(path: Path) -> tuple[int, ...]:
    """Return what any write changes, even one that is undone afterwards."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def sha256_of(path: Path) -> str:
    with path.open("rb") as raw:
        return hashlib.file_digest(raw, "sha256").hexdigest()


class DataFile:
    def __init__(self, path: Path, file_format: Format) -> None:
        self.name = str(path)
        self.format = file_format
        self._path = path
        self._raw: io.BufferedReader | None = None
        with self._errors():
            self.size = path.stat().st_size

    @property
    def position(self) -> int:
        """How many of `size` bytes the current reading has passed."""
        return self.size if self._raw is None or self._raw.closed else self._raw.tell()

    def stamp(self) -> object:
        with self._errors():
            return stamp_of(self._path)

    def fingerprint(self) -> str:
        with self._errors():
            return f"{self.format}:{sha256_of(self._path)}"

    def holds_rows(self, reading: ReadContext) -> bool:
        if self.format != "text":
            return self.format in _ROW_READERS
        # Excel's "Text" and "Unicode Text" are tables with tabs, under the extension .txt.
        with self.open() as stream:
            names = open_text(stream, reading.encoding).readline(1000).split("\t")
        return len(names) > 1 and reading.is_header(names)

    def records(self, reading: ReadContext) -> Iterator[RawRow]:
        with self.open() as stream:
            yield from _ROW_READERS.get(self.format, read_delimited)(stream, reading)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._errors(), self._path.open("rb") as self._raw:
            # Browsers unpack downloads and keep the name, so the content decides, not the .gz.
            if self._raw.peek(3).startswith(b"\x1f\x8b\x08") and self._may_be_gzipped():
                yield cast(IO[bytes], gzip.GzipFile(fileobj=self._raw))
            else:
                yield self._raw

    def _may_be_gzipped(self) -> bool:
        """Tokens can begin with any bytes."""
        return self.format != "tokens" or self.name.lower().endswith(".gz")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except NotTextError as error:
            hint = " Or name its encoding in the config, as in  encoding: cp1251"
            other = hint if "encoding" in str(error) else ""
            raise DataError(f"{self.name} {error}{other}") from None
        except (gzip.BadGzipFile, zlib.error, EOFError):
            raise DataError(f"{self.name} is a damaged gzip file. Copy it again.") from None
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror}.") from None
