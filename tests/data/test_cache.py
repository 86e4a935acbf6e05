"""Data is tokenised once, and the cache is never used for anything else."""

import os
from pathlib import Path

import pytest

from cloud_agents.config import Settings
from cloud_agents.data import prepare
from cloud_agents.data.encoder import Encoder
from cloud_agents.errors import DataError, DiskError

ROWS = [{"prompt": "the sum", "completion": "three", "other": "four"}, {"prompt": "q"}]
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"


def test_a_second_run_tokenises_nothing_and_reports_the_same_rows(load, monkeypatch):
    first = load(ROWS)
    Path("rows.jsonl").rename("moved.jsonl")
    monkeypatch.delattr(Encoder, "row")
    second = load("moved.jsonl", seed=1)
    assert second.sha256 == first.sha256
    assert second.notes == tuple(note.replace("rows.", "moved.") for note in first.notes)
    assert second.notes[-1] == "moved.jsonl: 1 row dropped, having no answer: line 2"


def test_changed_content_is_noticed_though_size_and_time_are_the_same(load, shown):
    path = Path("a.csv")
    for word in ("abc", "xyz"):
        path.write_text(f"text\n{word}\n")
        os.utime(path, (0, 0))
        assert shown(load("a.csv").train) == [f"{word[0]}[[{word[1:]}$]]"]


def test_a_changed_tokenizer_template_length_or_column_is_noticed(load, make_tokenizer):
    other_end, more_tokens = make_tokenizer(), make_tokenizer()
    other_end.eos_token = "<|im_end|>"
    more_tokens.add_tokens(["the sum"])
    corpora = [
        load(ROWS, make_tokenizer()),
        load(ROWS, make_tokenizer(style="sentencepiece")),
        load(ROWS, other_end),
        load(ROWS, more_tokens),
        load(ROWS, make_tokenizer(TEMPLATE)),
        load(ROWS, make_tokenizer(TEMPLATE.replace(":", "="))),
        load(ROWS),
        load(ROWS, max_length=9),
        load(ROWS, columns={"completion": "other"}),
    ]
    assert len({corpus.sha256 for corpus in corpora}) == len(corpora)


def test_the_vocabulary_is_checked_on_a_cache_hit_too(load, byte_tokenizer):
    load(ROWS)
    with pytest.raises(DataError, match="vocabulary has only 100"):
        prepare(Settings(data="rows.jsonl"), byte_tokenizer, vocab_size=100)


@pytest.mark.parametrize("name", ["tokens.u32", "index.u64", "manifest.json"])
def test_a_truncated_entry_is_made_again(name, load, shown):
    expected = shown(load(ROWS).train)
    (path,) = Path(".cache").rglob(name)
    path.write_bytes(path.read_bytes()[:-4])
    assert shown(load(ROWS).train) == expected


def test_an_interrupted_pass_leaves_no_entry(load):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(ROWS, progress=interrupt)
    assert list(Path(".cache").glob("*/*/*")) == []


def test_a_cache_that_cannot_be_written_names_the_remedy(load):
    Path(".cache").write_text("a file in the way")
    with pytest.raises(DiskError, match="CLOUD_AGENTS_CACHE"):
        load(ROWS)


def test_progress_moves_forwards_to_the_size_of_all_files(load):
    Path("a.txt").write_text("some words\n" * 20_000)
    Path("b.txt").write_text("more words\n" * 10_000)
    calls = []
    load("a.txt", eval_data="b.txt", progress=lambda *call: calls.append(call))
    assert len(calls) > 5
    assert calls == sorted(calls)
    assert calls[-1] == (330_000, 330_000)


def test_a_file_that_is_cut_while_it_is_read_and_then_restored_poisons_nothing(load):
    whole = "".join(f'{{"text": "row {number:04}"}}\n' for number in range(4000))
    (path := Path("a.jsonl")).write_text(whole)
    before, seen = path.stat(), []

    def meddle(done, total):
        seen.append(done)
        if len(seen) == 1:
            os.truncate(path, len(whole) // 2)
        elif done >= total // 2 and path.stat().st_size < len(whole):
            path.write_text(whole)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(DataError, match=r"a\.jsonl changed while it was read"):
        load("a.jsonl", progress=meddle)
    path.write_text(whole)
    assert len(load("a.jsonl").train) == 4000


def test_an_entry_of_the_first_release_is_not_trusted(load):
    load(ROWS)
    (folder,) = Path(".cache").glob("tokens-*")
    folder.rename(folder.with_name("tokens-v1"))
    load(ROWS)
    assert len(list(Path(".cache").glob("tokens-*"))) == 2


@pytest.mark.parametrize("template", [None, TEMPLATE])
@pytest.mark.parametrize("long", ["text", "prompt", "completion"])
def test_a_huge_row_costs_only_what_is_kept(load, make_tokenizer, monkeypatch, template, long):
    def rows(repeats):
        row = {} if long == "text" else {"prompt": "q", "completion": "a"}
        return [row | {long: "the sum is 中文 " * repeats}, dict.fromkeys([*row, long], "short")]

    tokenizer, lengths = make_tokenizer(template), []
    small, call = load(rows(50), tokenizer, max_length=32), type(tokenizer).__call__

    def measured(tokenizer, text, **options):
        lengths.append(len(text))
        return call(tokenizer, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", measured)
    huge = load(rows(100_000), tokenizer, max_length=32)
    assert (huge.sha256, huge.notes) == (small.sha256, small.notes)
    assert sum(lengths) < 400_000
