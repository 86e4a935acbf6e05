"""What becomes of odd rows: trained on as typed, or reported with their line."""

from pathlib import Path

import pytest

from cloud_agents.errors import DataError


def chat(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def test_numbers_and_strings_are_both_text_as_typed(load, shown):
    answers = ["72", '"72"', "1.50", "true", "12345678901234567890123"]
    Path("a.jsonl").write_text("\n".join(f'{{"question": "q", "answer": {a}}}' for a in answers))
    assert shown(load("a.jsonl").train) == ["q[[" + a.strip('"') + "$]]" for a in answers]


def test_an_empty_answer_is_reported_and_never_becomes_none_or_nan(load, shown):
    empty = [{"completion": value} for value in (None, "", " ", float("nan"))]
    corpus = load([{"prompt": "q"} | row for row in [{}, {"completion": "a"}, *empty]])
    assert shown(corpus.train) == ["q[[a$]]"]
    assert corpus.notes == ("rows.jsonl: 5 rows dropped, having no answer: lines 1, 3-6",)


def test_a_csv_row_is_reported_by_the_line_on_which_it_begins(load, shown):
    Path("a.csv").write_text('Title\nprompt,completion\n"two\nlines",a\n\nq,\nq\n,ab\nq,a \n')
    corpus = load("a.csv")
    assert shown(corpus.train) == ["two\nlines[[a$]]", "a[[b$]]", "q[[a $]]"]
    assert corpus.notes == (
        "a.csv: 1 row above the header skipped: line 1",
        "a.csv: 2 rows dropped, having no answer: lines 6-7",
        "a.csv: 1 row kept, though without a prompt: line 8",
        "a.csv: 1 row kept as typed, with a space at the start or the end: line 9",
    )


def test_rows_beyond_max_length_are_cut_or_dropped_and_reported(load, shown):
    pairs = [("q", "abcd"), ("q", "abcde"), ("qqqqqq", "a")]
    corpus = load([{"prompt": p, "completion": c} for p, c in pairs], max_length=6)
    assert shown(corpus.train) == ["q[[abcd$]]", "q[[abcde]]"]
    assert corpus.notes == (
        "rows.jsonl: 1 row cut to max_length (6 tokens): line 2",
        "rows.jsonl: 1 row dropped, having no answer within max_length (6 tokens): line 3",
    )


def test_a_conversation_needs_only_an_answer(load, shown):
    corpus = load(
        [
            chat(("user", "q"), ("assistant", "a"), ("user", "thanks")),
            chat(("system", "s"), ("assistant", "a")),
            chat(("system", "s"), ("user", "q")),
            chat(("user", "q"), ("tool", "42"), ("assistant", "a")),
        ]
    )
    assert shown(corpus.train) == ["q[[a$]]", "s[[a$]]"]
    assert corpus.notes == (
        "rows.jsonl: 1 row cut after the last answer: line 1",
        "rows.jsonl: 1 row kept, though without a prompt: line 2",
        "rows.jsonl: 1 row dropped, having no answer: line 3",
        "rows.jsonl: 1 row dropped, having tool calls, which need a chat template (set "
        "chat_template: chatml, or name a file with a template that shows it): line 4",
    )


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "abc", "id": 3}, "a[[bc$]]"),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, "Add.\n\n1 2[[3$]]"),
        ({"system": "s", "prompt": "q", "completion": "a"}, "s\n\nq[[a$]]"),
        (chat(("User", [{"type": "text", "text": "q"}]), ("Assistant", 4)), "q[[4$]]"),
        (chat(*[("user", "q"), ("assistant", "a")] * 2), "q[[a$]]q[[a$]]"),
        ({"prompt": chat(("user", "q"))["messages"], "completion": "a"}, "q[[a$]]"),
    ],
)
def test_each_shape_is_recognised_without_configuration(row, expected, load, shown):
    assert shown(load([row]).train) == [expected]


def test_columns_may_name_only_what_is_unusual(load, shown):
    row = {"question": "q", "solution": "s", "answer": "a"}
    assert shown(load([row], columns={"completion": "solution"}).train) == ["q[[s$]]"]


def test_a_single_column_needs_no_quotes_around_commas(load, shown):
    Path("a.csv").write_text('text\nyes, no\n"a ""b"", c"\n')
    assert shown(load("a.csv").train) == ["y[[es, no$]]", 'a[[ "b", c$]]']


def test_a_tsv_written_without_quoting_keeps_its_quotes(load, shown):
    Path("a.tsv").write_text('prompt\tcompletion\n"Hi" means?\t"Hello\nq\ta\n')
    assert shown(load("a.tsv").train) == ['"Hi" means?[["Hello$]]', "q[[a$]]"]


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit(load):
    Path("a.csv").write_text("text\n" + "word " * 40_000)
    assert len(load("a.csv").train) == 1


def test_files_that_a_folder_leaves_out_are_listed(load):
    Path("d").mkdir()
    for name in ("a.txt", "README.md", "b.png"):
        Path("d", name).write_text("some words")
    assert load("d").notes == ("skipped, not being data: d/README.md, d/b.png",)


def test_spaces_after_commas_are_layout_though_the_first_cell_is_quoted(load, shown):
    Path("rows.csv").write_text('prompt, completion\na,"b, c"\nd, e\nf, g\n')
    assert shown(load("rows.csv").train) == ["a[[b, c$]]", "d[[e$]]", "f[[g$]]"]


def test_an_unknown_role_in_a_prompt_is_named(load):
    with pytest.raises(DataError, match='the role "client"'):
        load([{"prompt": [{"role": "client", "content": "a"}], "completion": "b"}])
