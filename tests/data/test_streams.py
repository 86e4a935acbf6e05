"""Text and token files are cut into consecutive windows."""

import gzip
import random
from pathlib import Path

import numpy as np
import pytest

TEXT = "".join(f"Zeile {n}: Grüße aus dem Café.\n" for n in range(3000))


def joined(examples):
    return np.concatenate([example.tokens for example in examples]).tolist()


def test_a_text_is_cut_into_consecutive_windows_and_nothing_is_lost(load):
    Path("a.md").write_text(TEXT, encoding="utf-8")
    windows = list(load("a.md", max_length=1000).train)
    assert bytes(joined(windows)) == TEXT.encode()
    assert {len(window.tokens) for window in windows[:-1]} == {1000}
    assert all(not counted[0] and counted[1:].all() for _, counted in windows)


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_reading_in_pieces_gives_the_tokens_of_the_whole_text(style, load, make_tokenizer):
    words = ["the", "theme", "there", "sum", " ", " ", "  ", "\n", "\n\n", "."]
    text = "".join(random.Random(0).choices(words, k=80_000)) + "end\n"
    Path("a.txt").write_text(text)
    tokenizer = make_tokenizer(style=style)
    assert joined(load("a.txt", tokenizer, max_length=10**6).train) == tokenizer(text)["input_ids"]


STREAMS = {
    "windows.txt": TEXT.replace("\n", "\r\n").encode("cp1252"),
    "notepad.txt": TEXT.encode("utf-16"),
    "mac.txt": TEXT.replace("é", "e\u0301").encode(),
    "no-newline.txt": TEXT.rstrip().encode(),
    "blank-lines.md": f"{TEXT}\n \n".encode("utf-8-sig"),
    "packed.txt.gz": gzip.compress(TEXT.encode()),
    "tokens.bin": np.array(list(TEXT.encode()), dtype="<u2").tobytes(),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_gives_one_hash_however_it_was_saved(name, load):
    Path("clean.txt").write_bytes(TEXT.encode())
    Path(name).write_bytes(STREAMS[name])
    assert load(name).sha256 == load("clean.txt").sha256


def test_no_window_spans_two_files_and_a_lone_token_is_reported(load, shown):
    Path("a.txt").write_text("abcde\n")
    Path("b.txt").write_text("wxyz\n")
    corpus = load("*.txt", max_length=4)
    assert shown(corpus.train) == ["a[[bcd]]", "e[[\n]]", "w[[xyz]]"]
    assert corpus.notes == ("b.txt: the last token dropped, being alone in its window",)
