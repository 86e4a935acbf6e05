"""Text is read as it was written, or refused with the line and the remedy."""

import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cloud_agents.system.text import NotTextError, decode, open_text

MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
ENGLISH = "A line of plain words.\n" * 50_000
UNUSUAL = {
    "empty": "",
    "one letter": "é",
    "emoji": "😀" * 100_000,
    "terminal": "\x1b[31mred\x1b[0m ┌─┐",
    "code": "if(a&&b){c[0]=~d;} // →",
    "false declaration": "# coding: cp1252\ncafé",
    "cut by the sample": "中文" * 100_000,
    "late accent": ENGLISH + "café",
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_text_is_read_as_written(name):
    text = UNUSUAL[name]
    assert decode(text.encode()) == text
    for encoding in MARKED:
        assert decode(f"\ufeff{text}".encode(encoding)) == text, encoding


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_any_utf8_is_read_as_utf8(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("text", ["é", "€\n", "£5 ½ © “hi”", "Größe", "Spaß… für Jürgen, schön"])
@pytest.mark.parametrize("before", ["", ENGLISH], ids=["first", "late"])
def test_windows_1252_is_read_wherever_its_first_accent_lies(before, text):
    assert decode((before + text).encode("cp1252")) == before + text


@pytest.mark.parametrize("text", ["{}", "“hi”", "plain words", "a😁" * 100_000], ids=len)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_no_mark(encoding, text):
    assert decode(text.encode(encoding)) == text


DAMAGED = {
    "stray byte": ("Plain words, and a café.\nA naïve\n".encode() + b"\xe9", 3),
    "stray byte first": (b"\xe9\n" + (ENGLISH + "café, thé").encode(), 1),
    "beyond the sample": ("café\n".encode() * 100_000 + b"\xff", 100_001),
    "marked UTF-8": (b"\xef\xbb\xbfa\ncaf\xe9 cr\xe8me br\xfbl\xe9e", 2),
    "cut UTF-16": ("one\ntwo".encode("utf-16")[:-1], 2),
    "cut UTF-16 with no mark": ("one\ntwo".encode("utf-16-le")[:-1], 2),
    "Russian": ((ENGLISH + "Привет, это текст").encode("cp1251"), 50_001),
    "Chinese": ('{"text": "这是一段中文"}'.encode("gbk"), 1),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_and_other_scripts_are_refused_with_the_line(name):
    data, line = DAMAGED[name]
    with pytest.raises(NotTextError, match=f"damaged at line {line},.* Save it as UTF-8"):
        open_text(io.BytesIO(data))


def test_a_large_file_is_opened_in_little_memory():
    stream = io.BytesIO("Grüße aus Köln\n".encode("cp1252") * 2_000_000)
    tracemalloc.start()
    try:
        assert open_text(stream).readline() == "Grüße aus Köln\n"
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
