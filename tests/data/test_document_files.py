"""PDF, HTML, Word and reStructuredText files as text to train on."""

import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import matplotlib
import pytest
from matplotlib.figure import Figure

from cloud_agents.errors import ConfigError, DataError

TEXT = "Größe 5 € of a_b"
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
LOCKED = b"""%%PDF-1.4
1 0 obj <</Type/Catalog>> endobj
trailer <</Root 1 0 R/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>>>
""" % ((b"x" * 32,) * 2)


def write_pdf(path, text=None):
    figure = Figure()
    figure.text(0.1, 0.5, text) if text else figure.figimage([[0, 1], [1, 0]])
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(path)


def write_word(path, text):
    body = f"<w:body><w:p><w:r><w:t>{text}</w:t></w:r></w:p></w:body>"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("word/document.xml", f'<w:document xmlns:w="{WORD}">{body}</w:document>')


@pytest.fixture
def folder():
    Path("docs").mkdir()
    return Path("docs")


def test_each_format_gives_what_the_same_text_does(load, folder):
    Path("plain.txt").write_text(TEXT, "utf-8")
    write_pdf(folder / "a.pdf", TEXT)
    write_word(folder / "b.docx", TEXT)
    (folder / "c.rst").write_text(TEXT, "utf-8")
    page = f"<html><head>HEAD<style>p {{}}</style></head><body><p>{TEXT}</p><script>x</script>"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (folder / f"{encoding}.html").write_text(page.replace("HEAD", ""), encoding)
    (folder / "d.htm").write_text(page.replace("HEAD", "<meta charset=iso-8859-15>"), "iso-8859-15")
    for path in folder.iterdir():
        assert load(str(path)).sha256 == load("plain.txt").sha256, path
    assert len(load("docs").train) == 8


def test_a_document_that_gives_no_text_is_reported_by_name(load, folder, shown):
    write_pdf(folder / "scan.pdf")
    (folder / "locked.pdf").write_bytes(LOCKED)
    (folder / "locked.docx").write_bytes(
        b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16le")
    )
    (folder / "torn.docx").write_bytes(b"PK\x03\x04")
    with pytest.raises(DataError, match=r"(?s)nothing to train on.*scan\.pdf"):
        load("docs")
    write_word(folder / "whole.docx", "Yes")
    corpus = load("docs")
    assert shown(corpus.train) == ["Y[[es\n]]"]
    assert [note.split(" (")[0].split(", or")[0] for note in corpus.notes] == [
        "docs/locked.docx: skipped, being locked",
        "docs/locked.pdf: skipped, being locked",
        "docs/scan.pdf: skipped, having no text",
        "docs/torn.docx: skipped, being damaged",
    ]


def test_nothing_is_fetched_for_a_document(load, folder, shown):
    Path("secret.txt").write_text("SECRET")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        tags = f'<link rel=stylesheet href="{url}"><img src="{url}"><iframe src="{url}"></iframe>'
        (folder / "a.html").write_text(f'{tags}<a href="{url}">Link</a>')
        (folder / "b.rst").write_text(f".. include:: ../secret.txt\n.. raw:: html\n   :url: {url}")
        page, source = shown(load("docs").train)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (page, "SECRET" in source) == ("L[[ink\n]]", False)


def test_the_readers_libraries_start_no_telemetry(tmp_path):
    """ONNX Runtime would make an id under HOME as it is imported. It sends only seconds later."""
    code = """if True:
        import importlib.util, io, os, sys, types
        spec = importlib.util.find_spec("cloud_agents").submodule_search_locations[0]
        sys.modules["cloud_agents.data"] = package = types.ModuleType("data")
        package.__path__ = [spec + "/data"]  # Its own start would import torch.
        from cloud_agents.data.notes import Notes
        from cloud_agents.data.readers.documents import read_document
        from cloud_agents.data.readers.record import ReadContext
        context = ReadContext("a", Notes(), bool)
        print(*read_document(io.BytesIO(b"<p>a"), "html", context), flush=True)
        os._exit("onnxruntime" not in sys.modules)
    """
    home = {"HOME": str(tmp_path), "PATH": os.defpath}
    assert subprocess.check_output([sys.executable, "-c", code], env=home) == b"a\n\n"
    assert not list(tmp_path.rglob("*onnx*"))


def test_without_the_extra_a_document_names_the_command(load, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "markitdown", None)
    write_word(folder / "a.docx", "Yes")
    with pytest.raises(ConfigError, match=r"a\.docx is a document.*cloud-agents\[documents\]"):
        load("docs")


def test_an_objective_that_needs_rows_skips_a_folders_documents(load, folder):
    (folder / "pairs.csv").write_text("prompt,chosen,rejected\nq,a,b\n")
    write_pdf(folder / "about.pdf", TEXT)
    assert load("docs", objective="dpo").notes == (
        "skipped, since this objective needs rows: docs/about.pdf",
    )
    (folder / "pairs.csv").unlink()
    with pytest.raises(
        DataError, match=r"about\.pdf is one long text, and this objective needs rows"
    ):
        load("docs", objective="dpo")
