"""Several sources, each with its own columns, template, system prompt and weight."""

from collections import Counter
from pathlib import Path

import pytest

from cloud_agents.config import load_settings
from cloud_agents.data import prepare
from cloud_agents.errors import DataError


@pytest.fixture
def mix(byte_tokenizer):
    for name, head, count in [("a", "prompt,completion", 40), ("b", "prompt,completion", 80)]:
        Path(f"{name}.csv").write_text("\n".join([head, *(f"{name}{n},x" for n in range(count))]))
    Path("de.csv").write_text("Frage,Ort,Antwort\nWo {Ort}?,{Frage},Hier\n")

    def mix(*data, **settings):
        config = load_settings({"data": list(data), "eval_fraction": 0} | settings)
        return prepare(config, byte_tokenizer, vocab_size=256)

    return mix


def test_each_source_is_read_in_its_own_way_and_a_cells_braces_stay_text(mix, shown):
    german = {"path": "de.csv", "columns": {"prompt": "Frage", "completion": "Antwort"}}
    own = {"prompt_template": "{Ort}: {frage} ", "system_prompt": "Kurz."}
    corpus = mix("a.csv", german, german | own, prompt_template="Q: {prompt} ")
    assert {name: shown(rows)[0] for name, rows in corpus.train.sources.items()} == {
        "a.csv": "Q: a0 [[x$]]",
        "de.csv": "Q: Wo {Ort}? [[Hier$]]",
        "de.csv (2)": "Kurz.\n\n{Frage}: Wo {Ort}? [[Hier$]]",
    }
    assert 'without the column "Ort" (to put it in the prompt, name it in prompt_template)' in (
        "".join(corpus.notes)
    )


def test_a_file_that_lacks_the_named_columns_keeps_the_template_if_it_can_fill_it(mix, shown):
    Path("notes.jsonl").write_text('{"messages": [{"role": "assistant", "content": "Hi"}]}')
    named = {"columns": {"prompt": "Frage", "completion": "Antwort"}}
    corpus = mix("de.csv", "a.csv", "notes.jsonl", **named, prompt_template="Q: {prompt} ")
    assert shown(corpus.train.sources["a.csv"])[0] == "Q: a0 [[x$]]"
    assert (
        "notes.jsonl: read by its own columns, messages, and without prompt_template"
        in corpus.notes
    )


def test_a_template_gives_what_the_same_prompts_in_a_file_would(mix):
    Path("filled.csv").write_text("prompt,completion\n" + "".join(f"<a{n}>,x\n" for n in range(40)))
    assert mix("a.csv", prompt_template="<{prompt}>").sha256 == mix("filled.csv").sha256


@pytest.mark.parametrize(
    ("weight", "counts"), [(2, {2: 72}), (0.25, {1: 18}), (1.5, {1: 36, 2: 36})]
)
def test_a_weight_applies_after_the_held_out_rows_are_chosen(mix, shown, weight, counts):
    plain = mix("a.csv", "b.csv", eval_fraction=0.1)
    weighted = mix("a.csv", {"path": "b.csv", "weight": weight}, eval_fraction=0.1)
    assert shown(weighted.held_out) == shown(plain.held_out)
    assert shown(weighted.train.sources["a.csv"]) == shown(plain.train.sources["a.csv"])
    own = Counter(shown(weighted.train.sources["b.csv"]))
    assert Counter(own.values()) == counts
    assert own.keys() <= set(shown(plain.train))
    assert weighted.sha256 != plain.sha256


def test_the_seed_chooses_a_part_and_a_pair_stays_whole(mix, shown):
    Path("p.csv").write_text("prompt,chosen,rejected\n" + "".join(f"{n},a,b\n" for n in range(40)))
    half = {"path": "p.csv", "weight": 0.5}
    first, again, other = (shown(mix(half, objective="dpo", seed=n).train) for n in (0, 0, 1))
    assert first == again != other
    assert [row.replace("a", "b") for row in first[::2]] == first[1::2]


def test_a_small_source_keeps_its_held_out_rows_beside_a_large_one(mix):
    Path("book.rst").write_text(" ".join(map(str, range(30_000))))
    corpus = mix("book.rst", "a.csv", eval_fraction=0.25, max_length=8, max_eval_examples=30)
    assert {n: len(rows) for n, rows in corpus.held_out.sources.items()} == {
        "book.rst": 20,
        "a.csv": 10,
    }


def test_one_file_under_two_templates_has_the_same_rows_held_out(mix, shown):
    both = ({"path": "b.csv", "prompt_template": f"{n} {{prompt}}"} for n in "12")
    one, two = map(shown, mix(*both, eval_fraction=0.1).held_out.sources.values())
    assert [row[2:] for row in one] == [row[2:] for row in two] != []


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"columns": {"completion": "Label"}}, r'b\.csv has no column "Label"'),
        ({"prompt_template": "{txet}"}, r'b\.csv has no column "txet", which prompt_template'),
        ({"prompt_template": "{prompt} {y}"}, r'b\.csv has no column "y", which prompt_template'),
        (
            {"prompt_template": "{prompt} {completion}"},
            r"completion}, which is the answer in b\.csv",
        ),
        ({"columns": {"chosen": "x"}}, r"b\.csv: columns names chosen"),
        (
            {"path": "?.csv", "prompt_template": "{y}"},
            r"\?\.csv: prompt_template names y, and none",
        ),
    ],
)
def test_a_wrong_column_of_a_source_is_refused_by_name(mix, own, message):
    with pytest.raises(DataError, match=message):
        mix("a.csv", {"path": "b.csv"} | own)


def test_with_labels_a_text_beside_its_class_needs_no_columns(mix, shown):
    Path("c.csv").write_text("text,label\nFine,true\nBad,false\n")
    assert shown(mix("c.csv", labels="auto").train) == ["Fine[[true$]]", "Bad[[false$]]"]
