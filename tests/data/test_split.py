"""What is held out is always the same, and is never trained on."""

from pathlib import Path

import numpy as np
import pytest


def numbered(count):
    return [{"text": f"{n:04}"} for n in range(count)]


def numbers(examples):
    return [int(bytes(example.tokens[:4].tolist())) for example in examples]


@pytest.mark.parametrize(
    ("rows", "fraction", "most", "held_out"),
    [(100, 0.07, 512, 7), (100, 0.5, 3, 3), (100, 0, 512, 0), (5, 0.05, 512, 1), (1, 0.9, 512, 0)],
)
def test_every_row_is_either_trained_on_or_held_out(rows, fraction, most, held_out, load):
    corpus = load(numbered(rows), eval_fraction=fraction, max_eval_examples=most)
    assert len(corpus.held_out) == held_out
    assert sorted(numbers(corpus.train) + numbers(corpus.held_out)) == list(range(rows))


def test_held_out_rows_come_from_all_over_the_file_whatever_the_seed(load):
    first, second = (load(numbered(200), eval_fraction=0.1, seed=seed) for seed in (0, 1))
    chosen = numbers(first.held_out)
    assert chosen == numbers(second.held_out)
    assert [number // 10 for number in chosen] == list(range(20))
    assert {number % 2 for number in chosen} == {0, 1}


def test_a_stream_holds_out_its_end_and_uses_the_first_windows_of_that(load):
    np.arange(200, dtype="<u2").tofile("a.bin")
    corpus = load("a.bin", max_length=10, eval_fraction=0.25, max_eval_examples=2)
    assert [window.tokens[0] for window in corpus.train] == list(range(0, 150, 10))
    assert [window.tokens[0] for window in corpus.held_out] == [150, 160]
    assert corpus.notes[0].startswith("3 of the held-out examples not used")


def test_eval_data_takes_nothing_from_training_and_is_in_the_hash(load):
    corpora = []
    for text in ("9998", "9999"):
        Path("eval.csv").write_text(f"text\n{text}\n")
        corpora.append(load(numbered(10), eval_data="eval.csv", eval_fraction=0.5))
    assert numbers(corpora[0].train) == list(range(10))
    assert numbers(corpora[0].held_out) == [9998]
    assert corpora[0].sha256 != corpora[1].sha256
