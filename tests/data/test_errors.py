"""Any input gives examples or one of our errors, which says where and what to do."""

import gzip
import io
import json
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cloud_agents.data.notes import Notes
from cloud_agents.data.readers.json_rows import read_json
from cloud_agents.data.readers.record import MAX_ROW_CHARACTERS, ReadContext
from cloud_agents.errors import ConfigError, DataError

ROW = '{"prompt": "q", "completion": "a"}\n'
LONG = "x" * (MAX_ROW_CHARACTERS + 1)
FAULTS = {
    "unknown.csv": (
        "Fragen 2024\nFrage;Antwort\nWie, bitte?;So\n",
        'unknown.csv has no column "prompt". Its columns are "Frage" and "Antwort".\n'
        "Name them in the config:  columns: {prompt: Frage, completion: Antwort}",
    ),
    "notes.csv": ("FAQ\nAsks,Reply,Note\nq,a,\nq,b,\n", '"Asks", "Reply" and "Note"'),
    "half.jsonl": ('{"question": "q", "reply": "a"}', "{prompt: question, completion: reply}"),
    "one.csv": ("story\nonce\n", "columns: {text: story}"),
    "both.csv": ("text,prompt,completion\na,b,c\n", "more than one way"),
    "twice.csv": ("prompt,prompt,completion\na,b,c\n", 'more than one column "prompt"'),
    "comma.csv": ("prompt,completion\nq,a\nq,a, b\n", "line 3: the row has 3 cells"),
    "quote.csv": ('prompt,completion\nq,"a\nq,a\n', "line 2: a quote is not closed"),
    "header.csv": ("prompt,completion\n", "nothing to train on"),
    "empty.txt": ("\n", "nothing to train on"),
    "brace.jsonl": (ROW + ROW[:-2] + "\n" + ROW, "line 2: the row is not valid JSON"),
    "cut.json": (f"[\n{ROW},{ROW}", "Is the file cut off?"),
    "strings.json": ('["a", "b"]', "line 1: expected a row"),
    "nested.jsonl": ('{"prompt": "q", "completion": {"a": 1}}', "line 1: a cell holds a list"),
    "role.jsonl": ('{"messages": [{"role": "cat", "content": "a"}]}', 'the role "cat"'),
    "surrogate.jsonl": (ROW + '{"text": "a\\ud83d"}', "line 2: a cell is not valid Unicode"),
    "deep.jsonl": ('{"text": "a", "b": ' + "[" * 64 + "]" * 64 + "}", "more than 64 levels"),
    "deeper.jsonl": ('{"b": ' + "[" * 100_000, "more than 64 levels"),
    "long.jsonl": (f'{ROW}{{"text": "{LONG}"}}', "line 2: the row has more than 4,000,000"),
    "long.csv": (f"text\n{LONG}", "line 2: the row has more than 4,000,000"),
    "damaged.txt": ("é é é\nü\n".encode() + b"\xff", "damaged at line 3"),
    "russian.txt": ("Привет, это текст".encode("cp1251"), "Save it as UTF-8"),
    "renamed.csv": (b"PK\x03\x04abc", "not a text file"),
    "cut.jsonl.gz": (gzip.compress(ROW.encode() * 99)[:-9], "damaged gzip"),
    "text.xlsx": ("prompt,completion", "not a workbook"),
    "text.parquet": ("prompt,completion", "not a Parquet file"),
    "odd.bin": (b"\1\0\2", "odd number of bytes"),
    "beyond.bin": (b"\1\0\0\1", "token id 256, but the model's vocabulary has only 256"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_file(name, load):
    content, expected = FAULTS[name]
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(DataError) as caught:
        load(name)
    assert name in str(caught.value)
    assert expected in str(caught.value)


def test_one_broken_line_in_100_000_is_named():
    text = ROW * 76_542 + '{"prompt": "q, "completion": "a"}\n' + ROW * 23_457
    rows = read_json(io.BytesIO(text.encode()), ReadContext("big.jsonl", Notes(), bool))
    with pytest.raises(DataError, match=r"big\.jsonl, line 76543: "):
        list(rows)


def test_a_max_length_that_leaves_no_answer_says_to_raise_it(load):
    with pytest.raises(DataError, match="Raise max_length"):
        load([{"prompt": "a long question", "completion": "a"}], max_length=4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"data": None}, "data is not set"),
        ({"data": "rwos.jsonl"}, "Did you mean rows.jsonl"),
        ({"data": "folder/typo"}, "nothing is found at folder/typo"),
        ({"data": "*.csv"}, "nothing is found"),
        ({"data": "folder"}, "holds no data files"),
        ({"data": "rows.odt"}, "format of rows.odt is not known"),
        ({"data": "rows.jsonl", "eval_data": "x.csv"}, "eval_data: nothing is found"),
        ({"data": "rows.jsonl", "columns": {"text": "a", "prompt": "b"}}, "do not go together"),
        ({"data": "rows.jsonl", "chat_template": True}, "has no chat template"),
    ],
)
def test_a_wrong_setting_is_named(settings, expected, load):
    Path("folder").mkdir()
    Path("rows.jsonl").write_text(ROW)
    Path("rows.odt").write_text(ROW)
    with pytest.raises(ConfigError, match=expected):
        load(**settings)


def samples():
    book, sheet, columns = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    book.active.append(["text"])
    book.active.append(["words"])
    book.save(sheet)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["some", "words"]}), columns)
    return {
        "a.jsonl": ROW.encode() * 3,
        "a.json": json.dumps([json.loads(ROW)] * 3, indent=1).encode("utf-16"),
        "a.csv": b'prompt,completion\n"q, q",a\nq,"a\n""b"""\n',
        "a.tsv": b"prompt\tcompletion\nq\ta\n",
        "a.txt": "Grüße\n".encode() * 3,
        "a.csv.gz": gzip.compress(b"text\nwords\n", mtime=0),
        "a.bin": b"a\0b\0c\0",
        "a.xlsx": sheet.getvalue(),
        "a.parquet": columns.getvalue(),
    }


SAMPLES = samples()
splices = st.binary(max_size=4) | st.sampled_from([bytes([byte]) for byte in b'{}[]",:\\\n\r\t\0'])
names = st.sampled_from(
    ["text", "prompt", "completion", "messages", "role", "content", "system", "user", "assistant"]
)
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=4) | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)


def assert_examples_or_our_error(load, data):
    try:
        corpus = load(data, max_length=8)
    except DataError as error:
        assert str(error)
    else:
        assert len(corpus.train) > 0
        for tokens, counted in corpus.train:
            assert len(tokens) == len(counted) <= 8
            assert counted.any() and not counted[0]


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=60)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), splices), max_size=3))
def test_any_damage_to_a_file_gives_examples_or_our_error(name, load, edits):
    content = bytearray(SAMPLES[name])
    for where, removed, inserted in edits:
        start = int(where * len(content))
        content[start : start + removed] = inserted
    Path(name).write_bytes(content)
    assert_examples_or_our_error(load, name)


@settings(max_examples=200)
@given(st.lists(st.dictionaries(names, values, max_size=3), min_size=1, max_size=2))
def test_any_json_gives_examples_or_our_error(load, rows):
    assert_examples_or_our_error(load, rows)
