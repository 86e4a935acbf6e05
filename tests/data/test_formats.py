"""The same rows give the same examples in every format, shape and spelling."""

import csv
import gzip
import io
import json
import unicodedata
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from cloud_agents.errors import ConfigError

ANSWERS = ["None", "NA", "007", "nan", 'Say "café", twice;\nthen\tstop.', " 12 €", "#1", "1e3"]
PAIRS = [(f"Frage {n}: wie groß?", ANSWERS[n % len(ANSWERS)]) for n in range(500)]
ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]


def lines(rows=ROWS, **options):
    return "".join(json.dumps(row, **{"ensure_ascii": False, **options}) + "\n" for row in rows)


def table(rows=PAIRS, header=("prompt", "completion"), **options):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


def renamed(*names):
    return [dict(zip(names, pair, strict=True)) for pair in PAIRS]


def conversations(column="messages", keys=("role", "content"), roles=("user", "assistant")):
    return [
        {column: [dict(zip(keys, turn, strict=True)) for turn in zip(roles, pair, strict=True)]}
        for pair in PAIRS
    ]


def workbook(*sheets):
    book, out = openpyxl.Workbook(write_only=True), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=99)
    return out.getvalue()


HEADER = ("prompt", "completion")
FILES = {
    "escaped.jsonl": lines(ensure_ascii=True),
    "decomposed.jsonl": unicodedata.normalize("NFD", lines()),
    "joined.jsonl": f"\ufeff{lines(ROWS[:9])}\n  \n\ufeff{lines(ROWS[9:])}".rstrip(),
    "crlf-in-strings.jsonl": lines().replace("\\n", "\\r\\n"),
    "utf-16.jsonl": lines().encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(lines().encode()),
    "unpacked.jsonl.gz": lines(),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": lines(),
    "indented.json": json.dumps(ROWS, indent=40),
    "wrapped.json": json.dumps({"data": ROWS}),
    "question.jsonl": lines(renamed("question", "answer")),
    "alpaca.json": json.dumps([row | {"input": ""} for row in renamed("instruction", "output")]),
    "messages.jsonl": lines(conversations()),
    "sharegpt.jsonl": lines(conversations("conversations", ("from", "value"), ("human", "gpt"))),
    "mixed-shapes.jsonl": lines(ROWS[:3] + conversations()[3:]),
    "plain.csv": table(),
    "CAPITALS [1].CSV": table(),
    "excel.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": table().replace("\n", "\r"),
    "german.csv": table(delimiter=";").encode("cp1252"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "titled.csv": "Text,\nOur questions, 2024\n,\n" + table() + ",\n\n,\n",
    "header.csv": table(header=("Prompt ", " COMPLETION")),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "reordered.csv": table([(a, "x", p, "") for p, a in PAIRS], ("completion", "id", "prompt", "")),
    "joined.csv": table(PAIRS[:50]) + table(PAIRS[50:]),
    "messages.csv": table([[json.dumps(row["messages"])] for row in conversations()], ["messages"]),
    "packed.csv.gz": gzip.compress(table().encode("utf-16")),
    "plain.tsv": table(delimiter="\t"),
    "bare-utf-16.tsv": table(delimiter="\t").encode("utf-16-be"),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "plain.xlsx": workbook([HEADER, *PAIRS]),
    "offset.xlsx": workbook([["Title"], [], *([None, *row] for row in [HEADER, *PAIRS])]),
    "sheets.xlsx": workbook([["Read me"]], [HEADER, *PAIRS[:7]], [HEADER, *PAIRS[7:]]),
    "plain.parquet": parquet(ROWS),
    "messages.parquet": parquet(conversations()),
}


@pytest.fixture
def reference(load):
    return load(ROWS, eval_fraction=0.05).sha256


@pytest.fixture(autouse=True)
def _own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")


def test_the_reference_is_each_prompt_then_its_answer_then_the_end_token(load):
    for example, (prompt, answer) in zip(load(ROWS).train, PAIRS, strict=True):
        assert bytes(example.tokens.tolist()) == f"{prompt}{answer}\0".encode()
        assert bytes(example.tokens[example.counted].tolist()) == f"{answer}\0".encode()


@pytest.mark.parametrize("name", FILES)
def test_500_rows_give_one_hash_in_any_file(name, load, reference):
    content = FILES[name]
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert load(name, eval_fraction=0.05).sha256 == reference


@pytest.mark.parametrize("data", ["parts", "parts/**", ["parts/a.csv", "parts/b/*.jsonl"]])
def test_500_rows_give_one_hash_across_files(data, load, reference):
    Path("parts/b").mkdir(parents=True)
    Path("parts/a.csv").write_text(table(PAIRS[:100]), encoding="utf-8")
    Path("parts/b/c.jsonl").write_text(lines(ROWS[100:]), encoding="utf-8")
    for clutter in ("~$a.xlsx", ".hidden.csv", "README.md", "logo.png"):
        Path("parts", clutter).write_text("not data")
    assert load(data, eval_fraction=0.05).sha256 == reference


def test_500_rows_give_one_hash_under_named_columns(load, reference):
    columns = {"prompt": "frage", "completion": "Antwort"}
    assert (
        load(renamed("Frage", "Antwort"), columns=columns, eval_fraction=0.05).sha256 == reference
    )


def test_500_rows_give_one_hash_as_a_data_set_with_a_card(load, reference):
    Path("set").mkdir()
    Path("set/rows.parquet").write_bytes(parquet(ROWS))
    Path("set/README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files: rows.parquet\n---\n"
    )
    assert load("set:main", eval_fraction=0.05).sha256 == reference
    assert len(load("set:main@train[:10]").train) == 10


def test_a_saved_data_set_gives_each_setting_its_split(load, reference):
    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows, test=rows.select(range(3))).save_to_disk("set")
    assert load("set", eval_fraction=0.05).sha256 == reference
    assert len(load("set", eval_data="set").held_out) == 3
    with pytest.raises(ConfigError, match="Its splits are train, test"):
        load("set@dev")


def test_one_changed_character_or_mask_changes_the_hash(load):
    hashes = {
        load([{"prompt": prompt, "completion": answer}]).sha256
        for prompt, answer in [("ab", "c"), ("a", "bc"), ("ab", "d")]
    }
    assert len(hashes) == 3


def test_a_workbooks_numbers_read_as_the_sheet_shows_them(load, shown):
    book = openpyxl.Workbook()
    book.active.append(HEADER)
    cells = [(72, "General"), (0.1 + 0.2, "General"), (7, "000"), (0.5, "0%"), (2.5, "0.00")]
    for value, number_format in [*cells, (45322, "yyyy-mm-dd"), ("#DIV/0!", "General")]:
        book.active.append(["q", value])
        book.active.cell(book.active.max_row, 2).number_format = number_format
    book.save("a.xlsx")
    corpus = load("a.xlsx")
    answers = ["72", "0.3", "007", "50%", "2.50", "2024-01-31"]
    assert shown(corpus.train) == [f"q[[{answer}$]]" for answer in answers]
    assert corpus.notes == ('a.xlsx: 1 row dropped, having no answer: sheet "Sheet", row 8',)
