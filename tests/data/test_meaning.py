"""Pairs, prompts, references and columns mean what they say, or the user hears why not."""

import io
import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest

from cloud_agents.config import Settings
from cloud_agents.data import Encoder
from cloud_agents.data.tokenizer import template_of
from cloud_agents.errors import DataError
from cloud_agents.scores import number

CHATML = template_of(Settings(chat_template="chatml"))
GRPO = {"objective": "grpo", "rewards": "number"}
ASKED = "<|im_start|>user\n1+1?<|im_end|>\n<|im_start|>assistant\n"
FRUIT = {"prompt": "Name a fruit.", "chosen": "Plum.", "rejected": "Brick."}


def written(name, text):
    Path(name).write_text(text)
    return name


def references(corpus):
    return [corpus.train.question(index).reference for index in range(len(corpus.train))]


def test_a_pair_whose_sides_are_the_same_once_cut_is_dropped(load):
    late = {"prompt": "Oil?", "chosen": "Sand. " * 9 + "Dry.", "rejected": "Sand. " * 9 + "Ball."}
    corpus = load([late, FRUIT], objective="dpo", max_length=32)
    assert len(corpus.train) == 2
    assert corpus.notes == (
        "rows.jsonl: 1 row dropped, having the same answer twice within max_length (32 tokens): "
        "line 1",
    )


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected", "is_guessed"),
    [
        ("\n\nHuman: What melts ice?\n\nAssistant:", " You can salt it.", " You can wait.", False),
        (
            "Human: A?\nAssistant: B\nHuman: C?\nAssistant:",
            " So:\nAnswer: 4",
            " So:\nAnswer: 5",
            False,
        ),
        ("问\uff1a水在几度结冰\uff1f答\uff1a", "零度。", "十度。", False),
        ("### Instruction:\nAdd.\n\n### Response:\n", "It is 4", "It is 5", False),
        ("Capital of Peru?\n", "Lima", "Quito", True),
        ("What melts ice?", " You can salt it.", " You can wait.", True),
        ("The sky is", " blue.", " black.", True),
        ("天空是", "蓝的", "绿的", True),
    ],
)
def test_an_implicit_prompt_ends_where_the_answer_begins(
    load, shown, prompt, chosen, rejected, is_guessed
):
    corpus = load([{"chosen": prompt + chosen, "rejected": prompt + rejected}], objective="dpo")
    assert shown(corpus.train) == [f"{prompt}[[{answer}$]]" for answer in (chosen, rejected)]
    assert any("prompt guessed" in note for note in corpus.notes) == is_guessed


@pytest.mark.parametrize("form", ["csv", "json"])
def test_a_pair_with_a_blank_prompt_is_dropped_and_reported(load, form):
    text = "prompt,chosen,rejected\nName one,A plum,A brick\n,A cherry too,A pebble too\n"
    rows = [FRUIT, FRUIT, {"chosen": "A cherry too", "rejected": "A pebble too"}]
    corpus = load(written("pairs.csv", text) if form == "csv" else rows, objective="dpo")
    assert corpus.notes[0].endswith("1 row dropped, having no prompt: line 3")


@pytest.mark.parametrize(
    "prompt", [ASKED, ASKED.strip(), ASKED.removesuffix("<|im_start|>assistant\n")]
)
def test_a_prompt_that_has_been_through_the_template_does_not_go_again(
    load, shown, make_tokenizer, prompt
):
    tokenizer, rows = make_tokenizer(CHATML), [{"prompt": prompt, "answer": "2"}]
    assert shown(load(rows, tokenizer, **GRPO).train, tokenizer) == [ASKED]
    assert shown(load(rows, tokenizer).train, tokenizer) == [f"{ASKED}[[2<|im_end|>]]"]


def test_a_question_about_a_templates_token_is_still_a_question(load, shown, make_tokenizer):
    tokenizer, rows = make_tokenizer(CHATML), [{"prompt": "<|im_end|> is?", "answer": "2"}]
    assert shown(load(rows, tokenizer).train, tokenizer)[0].startswith(
        "<|im_start|>user\n<|im_end|>"
    )


def test_an_answer_keeps_its_special_tokens_but_not_the_marks_of_turns(make_tokenizer):
    tokenizer = make_tokenizer(CHATML)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<ans>", "</ans>"]})
    tokens = tokenizer("<|im_start|><ans>7</ans></s><|im_end|>").input_ids
    assert Encoder(tokenizer, Settings()).decode(tokens) == "<ans>7</ans>"


@pytest.mark.parametrize("columns", [{}, {"reference": "reward_model.ground_truth"}])
@pytest.mark.parametrize("form", ["json", "csv"])
def test_a_row_of_verl_has_its_reference_inside_a_column(load, columns, form):
    inner = {"style": "rule", "ground_truth": "42"}
    data = [{"prompt": [{"role": "user", "content": "6 times 7?"}], "reward_model": inner}]
    if form == "csv":
        cell = json.dumps(inner).replace('"', '""')
        data = written("rows.csv", f'prompt,reward_model\n6 times 7?,"{cell}"\n')
    corpus = load(data, **GRPO, columns=columns)
    assert (references(corpus), corpus.notes) == (["42"], ())


def test_any_column_may_be_dotted_and_a_wrong_key_is_named(load, shown):
    rows = [{"item": {"q": "a?"}, "answers": {"text": ["b", "c"]}, "x.y": "d"}]
    columns = {"prompt": "item.q", "completion": "answers.text.0", "context": "x.y"}
    assert shown(load(rows, columns=columns).train) == ["a?\n\nd[[b$]]"]
    with pytest.raises(DataError, match=r'no "ctx" in its column "item".* It has q\.'):
        load(rows, columns=columns | {"context": "item.ctx"})


def test_text_beside_a_category_offers_both_readings(load, shown):
    name = written("rows.csv", "text,category\nMy card is lost,card\n")
    with pytest.raises(DataError) as refusal:
        load(name)
    assert re.findall("columns: .*", str(refusal.value)) == [
        "columns: {prompt: text, completion: category}",
        "columns: {text: text}",
    ]
    as_answer = load(name, columns={"prompt": "text", "completion": "category"})
    assert shown(as_answer.train) == ["My card is lost[[card$]]"]
    assert shown(load(name, columns={"text": "text"}).train) == ["M[[y card is lost$]]"]


def test_of_two_files_one_may_need_columns(load, shown):
    german, usual = (
        written("de.csv", "Frage,Antwort\na,b\n"),
        written("en.csv", "question,answer\nc,d\n"),
    )
    with pytest.raises(DataError, match=r"(?s)de\.csv .*\{prompt: Frage, completion: Antwort\}"):
        load([usual, german])
    columns = {"prompt": "Frage", "completion": "Antwort"}
    corpus = load([usual, german], columns=columns)
    assert shown(corpus.train) == ["c[[d$]]", "a[[b$]]"]
    assert corpus.notes == ("en.csv: read by its own columns, question, answer",)
    assert shown(load(german, eval_data=usual, columns=columns).held_out) == ["c[[d$]]"]

    french = written("fr.csv", "Demande,Réponse\ne,f\n")
    with pytest.raises(
        DataError, match=r"{path: fr\.csv, columns: {prompt: Demande, completion: Réponse}}"
    ):
        load([german, french], columns=columns)
    with pytest.raises(DataError, match="none of the files"):
        load([usual, usual], columns=columns)


def test_references_with_decimal_commas_have_their_values(load):
    name = written("rows.csv", "question;answer\na;2,5\nb;(20,25)\nc;12 000\n")
    assert number(["2.5", "-20.25", "12000"], references(load(name, **GRPO))) == [1, 1, 1]


@pytest.mark.parametrize(
    "text", ["question;answer\na;7\nb;1.234\n", 'question,answer\na,"2,5"\nb,"1,234"\n']
)
def test_a_reference_that_may_have_either_value_is_named(load, text):
    with pytest.raises(DataError, match=r'rows\.csv, line 3: the reference "1.234" may'):
        load(written("rows.csv", text), **GRPO)


def test_references_that_cannot_be_read_are_counted_and_listed(load):
    answers = ["1,234", "", float("nan"), "#DIV/0!", "5", "many"]
    corpus = load([{"question": "?", "answer": answer} for answer in answers], **GRPO)
    assert corpus.notes == (
        "rows.jsonl: 4 rows not judged by number, having no reference that it can read: "
        "lines 2-4, 6",
    )


def test_a_held_out_row_that_is_trained_on_too_is_not_evaluated(load, shown):
    rows = [{"text": "same" if n % 2 else f"row {n}"} for n in range(40)]
    corpus = load(rows, eval_fraction=0.25)
    assert len(corpus.held_out) and not set(shown(corpus.held_out)) & set(shown(corpus.train))
    assert "in the training data are not evaluated on" in corpus.notes[0]


@pytest.mark.parametrize(
    ("part", "end", "padding", "said"),
    [
        ("xl/worksheets/sheet1.xml", b"</row>", b"<c/>" * 5_000_000, "cells or styles"),
        ("xl/sharedStrings.xml", b"</sst>", b"<si><t>a</t></si>" * 200_000, "no cell uses"),
    ],
    ids=["cells", "texts"],
)
def test_a_workbook_that_is_far_more_than_its_rows_is_refused(load, part, end, padding, said):
    (book := openpyxl.Workbook()).active.append(["text"])
    book.active.append(["a row"])
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile("rows.xlsx", "w", 8) as target:
        parts = {part: b"<sst></sst>"} | {name: source.read(name) for name in source.namelist()}
        for name, text in parts.items():
            target.writestr(name, text.replace(end, padding + end, 1) if name == part else text)
    with pytest.raises(DataError, match=said):
        load("rows.xlsx")


def test_infinity_in_a_row_is_a_number_and_nan_is_an_empty_cell(load):
    row = {"prompt": "?", "limit": float("inf"), "note": float("nan")}
    corpus = load([row], objective="grpo", rewards="mine.py:f")
    columns = corpus.train.question(0).columns
    assert (columns["limit"], columns["note"]) == (float("inf"), None)
