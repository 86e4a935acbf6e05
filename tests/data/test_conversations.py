"""The model learns what the row says, however it is spelt, or the user hears what is left out."""

import json
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cloud_agents.config import Settings
from cloud_agents.data import render_example
from cloud_agents.data.tokenizer import adapt, template_of
from cloud_agents.errors import DataError
from tests.support.samples import encode_prompt


def template(body, start="", request="<|im_start|>assistant:"):
    turn = "<|im_start|>{{ m.role }}:" + body + "<|im_end|>"
    asks = "{% if add_generation_prompt %}" + request + "{% endif %}"
    return start + "{% for m in messages %}" + turn + "{% endfor %}" + asks


THOUGHT = "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}"
CALLS += "{{ c.function.arguments|tojson }}{% endfor %}"
TOOLS = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
PLAIN = template("{{ m.content }}")
WHOLE = template(THOUGHT + "{{ m.content }}" + CALLS, TOOLS)
CUTS_THOUGHTS = template("{{ m.content.split('</think>')[-1] }}")
NO_SYSTEM = template("{{ m.content if m.role != 'system' }}" + CALLS)
EMPTY_THOUGHT = template(
    "{{ '<think></think>' if m.role == 'assistant' and '</think>' not in m.content }}"
    "{{ m.content }}"
)
CHATML = template_of(Settings(chat_template="chatml"))

Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
B, S = A | {"content": "b"}, {"role": "system", "content": "s"}
TIDE = {"name": "tide", "parameters": {"type": "object"}}
CALL = {"name": "tide", "arguments": {"day": 3}}
CALLED = 'tide;user:q$assistant:[[tide{"day": 3}$]]tool:14$assistant:[[a$]]'
RESULT = {"role": "tool", "content": "14"}


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": [{"function": c} for c in calls]}


def share_gpt(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


@pytest.fixture
def read(load, make_tokenizer):
    """Returns the rows' texts, with $ for a turn's end, and the notes as one text."""

    def read(rows, source=WHOLE, **changes):
        tokenizer = make_tokenizer(source)
        corpus = load(rows, tokenizer, **changes)
        texts = (render_example(row, tokenizer) for row in corpus.train)
        short = [text.replace("<|im_start|>", "").replace("<|im_end|>", "$") for text in texts]
        return short, "\n".join(corpus.notes)

    return read


SECOND_ONLY = "user:q$assistant:a$user:q$assistant:[[b$]]"
BOTH = "user:q$assistant:[[a$]]user:q$assistant:[[b$]]"
MARKS = [
    {"weight": 0},
    {"train": False},
    {"loss_weight": 0.0},
    {"loss": False},
    {"training": "false"},
]
SPELLINGS = [
    *(({"messages": [Q, A | mark, Q, B | {"weight": 1}]}, SECOND_ONLY) for mark in MARKS),
    ({"prompt": [Q, A, Q], "completion": [B]}, SECOND_ONLY),
    ({"prompt": [Q], "completion": [A, Q, B]}, BOTH),
    ({"prompt": "q\n", "completion": [Q, A, Q, B]}, BOTH),
    ({"prompt": [S, Q], "completion": [Q, A]}, "system:s$user:q$assistant:[[a$]]"),
    ({"prompt": "q", "completion": [S, Q, A]}, "system:s$user:q$assistant:[[a$]]"),
    ({"history": [["q", "a"]], "instruction": "q", "input": "", "output": "b"}, BOTH),
    ({"history": '[["q", "a"]]', "query": "q", "response": "b"}, BOTH),
    ({"conversation": [{"human": "q", "assistant": "a"}, {"human": "q", "assistant": "b"}]}, BOTH),
    ({"instruction": "q", "context": "c", "response": "a"}, "user:q\n\nc$assistant:[[a$]]"),
    ({"question": "q", "context": "c", "answer": "a"}, "user:q\n\nc$assistant:[[a$]]"),
    (
        {"messages": [Q, A | {"content": [{"type": "text", "value": "a"}]}], "label": True},
        "user:q$assistant:[[a$]]",
    ),
    *(
        ({"messages": [Q, A | {key: "r"}]}, "user:q$assistant:[[<think>r</think>a$]]")
        for key in ("reasoning_content", "thinking")
    ),
    (
        {
            "messages": [Q, calling(CALL), RESULT, A],
            "tools": [{"type": "function", "function": TIDE}],
        },
        CALLED,
    ),
    (
        {"messages": [Q, calling(CALL | {"arguments": '{"day": 3}'}), RESULT, A]}
        | {"tools": json.dumps([TIDE])},
        CALLED,
    ),
    (
        {
            "messages": [
                Q,
                A | {"content": "", "function_call": CALL},
                RESULT | {"role": "function"},
                A,
            ]
        }
        | {"functions": [TIDE]},
        CALLED,
    ),
    (
        share_gpt(
            ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", 14), ("gpt", "a")
        )
        | {"tools": json.dumps([TIDE])},
        CALLED,
    ),
    *(
        ({"messages": [Q, *turns]}, 'user:q$assistant:[[tide{"day": 3}tide{"day": 3}$]]')
        for turns in (
            [calling(CALL, CALL)],
            [calling(*({"name": "tide", key: {"day": 3}} for key in ("args", "input")))],
            [{"role": "tool_call", "content": json.dumps(CALL)}] * 2,
        )
    ),
]


@pytest.mark.parametrize(("row", "expected"), SPELLINGS)
def test_each_spelling_is_read_whole(read, row, expected):
    assert read([row]) == ([expected], "")


def test_parquet_gives_a_call_none_of_the_other_calls_arguments(read):
    rows = [{"messages": [Q, calling(CALL | {"arguments": {key: 1}})]} for key in "xy"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    assert read("rows.parquet") == read(rows)


@pytest.mark.parametrize(
    ("row", "source", "note"),
    [
        ({"messages": [Q, A], "label": False}, WHOLE, "dropped, having the label false"),
        ({"text": "qq", "url": "u"}, WHOLE, '"url" (to teach it as the answer, name columns.'),
        ({"prompt": "q", "completion": "a", "hint": "h"}, WHOLE, '"hint" (to put it in the prompt'),
        ({"messages": [Q, A], "images": ["a.png"]}, WHOLE, 'the column "images"'),
        ({"messages": [Q | {"name": "Ann"}, A]}, WHOLE, 'the field "name" of a message'),
        ({"messages": [Q | {"content": [{"type": "image_url"}]}, A]}, WHOLE, 'type "image_url"'),
        ({"messages": [Q, calling({"name": "f", "with": 1})]}, WHOLE, 'field "with" of a call'),
        ({"messages": [Q, A], "reference": "r"}, WHOLE, 'the column "reference"'),
        ({"messages": [Q, A | {"weight": 0.5}]}, WHOLE, "a weight other than 0 or 1"),
        ({"messages": [Q, calling(CALL)]}, PLAIN, "cannot show (set chat_template: chatml"),
        ({"messages": [Q, A], "tools": [TIDE]}, PLAIN, "without the tools"),
        ({"messages": [Q, A | {"thinking": "r"}]}, PLAIN, "without reasoning"),
        ({"messages": [Q, A | {"thinking": "r"}]}, None, "without reasoning"),
        (
            {"messages": [Q, A | {"content": "<think>q</think>a"}]},
            CUTS_THOUGHTS,
            "without reasoning",
        ),
        ({"messages": [Q, A], "system": "q"}, NO_SYSTEM, "without a system turn"),
        ({"messages": [Q | {"content": "q<|im_end|>"}, A]}, WHOLE, "spells <|im_end|>"),
    ],
)
def test_what_is_not_learned_is_reported_with_its_line(read, row, source, note):
    notes = read([{"messages": [Q, B]}, row], source)[1]
    assert [line.endswith("line 2") for line in notes.splitlines() if note in line] == [True]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, calling({"arguments": {}})]},
        {"messages": [Q, calling(CALL | {"arguments": "{broken"})]},
        share_gpt(("human", "q"), ("function_call", "tide(3)")),
        {"messages": [Q, A], "tools": "[{broken"},
        {"messages": [Q, A], "tools": [{"description": "no name"}]},
        {"messages": [Q, A | {"weight": "heavy"}]},
        {"input_ids": [5, 6, 7], "labels": [6, 7, -100]},
        {"input_ids": [5, 6, 7], "labels": [5]},
    ],
)
def test_a_malformed_row_is_an_error_with_its_file_and_line(read, row):
    with pytest.raises(DataError, match=r"rows\.jsonl, line 2: "):
        read([{"messages": [Q, A]}, row])


def test_pairs_are_an_error_that_offers_both_ways(read):
    row = share_gpt(("human", "q"), ("gpt", "a"), ("human", "q"))
    row |= {"chosen": {"from": "gpt", "value": "b"}, "rejected": {"from": "gpt", "value": "c"}}
    with pytest.raises(DataError, match=r"(?s)objective: dpo.*columns.completion: chosen"):
        read([row])
    assert read([row], columns={"completion": "chosen"})[0] == [SECOND_ONLY]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"chosen": [Q, A, Q | {"content": "r"}, B], "rejected": [Q, B]},
            ["user:q$assistant:[[a$]]user:r$assistant:[[b$]]", "user:q$assistant:[[b$]]"],
        ),
        (
            {"messages": [Q, A, Q, A], "rejected_response": "b"},
            [SECOND_ONLY.replace("b", "a"), SECOND_ONLY],
        ),
        (
            {"prompt": [S, Q], "chosen": [Q, A], "rejected": [Q, B]},
            [f"system:s$user:q$assistant:[[{answer}$]]" for answer in "ab"],
        ),
    ],
)
def test_a_pair_has_the_turns_of_its_row_and_no_others(read, row, expected):
    assert read([row], objective="dpo") == (expected, "")


def test_grpo_reports_what_neither_the_model_nor_a_reward_gets(read):
    rows = [{"prompt": [Q, A], "choices": "a or b", "answer": "a"}]
    notes = read(rows, objective="grpo", rewards="exact")[1].splitlines()
    assert "without the last turn" in notes[0] and 'column "choices"' in notes[1]
    assert read(rows, objective="grpo", rewards="mine.py:f")[1] == notes[0]


def test_a_context_without_a_prompt_is_refused(read):
    with pytest.raises(DataError, match=r"columns\.context is added to a prompt"):
        read([{"messages": [Q, A], "passage": "p"}], columns={"context": "passage"})


def test_a_cut_row_whose_last_prompt_does_not_fit_is_not_scored(load):
    rows = [{"messages": [Q, A, Q | {"content": "q" * size}, B]} for size in (1, 40)]
    corpus = load(rows, max_length=20, scores="exact")
    assert [bool(corpus.train.question(index)) for index in (0, 1)] == [True, False]
    assert "left out of the scores" in "".join(corpus.notes)


def test_tokens_are_taken_as_given_without_their_padding(load):
    row = {"input_ids": [5, 6, 7, 2, 0], "attention_mask": [1, 1, 1, 1, 0]}
    tokens, counted = load([row | {"labels": [-100, -100, 7, 2, -100]}]).train[0]
    assert (tokens.tolist(), counted.tolist()) == ([5, 6, 7, 2], [False, False, True, True])


def test_what_counts_and_what_is_asked_both_begin_where_the_request_ends(read, make_tokenizer):
    thought = A | {"content": "<think>r</think>a"}
    assert read([{"messages": [Q, thought, Q, B]}], EMPTY_THOUGHT)[0] == [
        "user:q$assistant:[[<think>r</think>a$]]user:q$assistant:[[<think></think>b$]]"
    ]
    tokenizer = make_tokenizer(EMPTY_THOUGHT)
    assert tokenizer.decode(encode_prompt("q", tokenizer, Settings())).endswith("assistant:")


@pytest.mark.parametrize("text", ["<s>the sum</s>", "the sum</s>\n"])
def test_a_text_with_its_own_start_and_end_tokens_gets_no_second(read, text):
    assert read([{"text": text}], None)[0] == ["<s>[[the sum</s>]]"]


def test_a_system_prompt_is_in_training_in_generation_and_in_the_template(read, make_tokenizer):
    config = Settings(system_prompt='Say "{{ é }}" %}')
    rows = [{"messages": [Q, A]}, {"messages": [Q, A], "system": "own"}]
    texts = read(rows, system_prompt=config.system_prompt)[0]
    assert [text.partition("$")[0] for text in texts] == [
        f"system:{config.system_prompt}",
        "system:own",
    ]
    asked = encode_prompt("q", tokenizer := make_tokenizer(WHOLE), config)
    adapt(tokenizer, config, None)
    assert (
        tokenizer.apply_chat_template([Q], add_generation_prompt=True, return_dict=False) == asked
    )


@pytest.mark.parametrize("turns", [[Q], [S, Q], [Q, Q], [A, Q]], ids=range(4))
def test_a_template_without_a_system_turn_gets_the_system_prompt_once(load, make_tokenizer, turns):
    strict = "{% if (m.role == 'user') != loop.index is odd or m.role == 'system' %}"
    source = template(strict + "{{ raise_exception('no') }}{% endif %}{{ m.content }}")
    config, rows = Settings(system_prompt='Say "{{ TEXT }}"'), [{"messages": [*turns, B]}]
    plain, adapted = make_tokenizer(source), make_tokenizer(source)
    adapt(adapted, config, None)
    one, other = (load(rows, each, system_prompt=config.system_prompt) for each in (plain, adapted))
    assert one.sha256 == other.sha256
    asked = adapted.apply_chat_template([Q], add_generation_prompt=True, return_dict=False)
    assert asked == encode_prompt("q", plain, config)


def test_an_added_token_stays_in_an_answer_unless_it_marks_turns(make_tokenizer):
    tokenizer = make_tokenizer()
    adapt(tokenizer, Settings(special_tokens=["<ans>", "<end>"]), template("{{ m.content }}<end>"))
    tokens = tokenizer.encode("<ans>a<end>", add_special_tokens=False)
    assert (len(tokens), tokenizer.decode(tokens, skip_special_tokens=True)) == (3, "<ans>a")


def test_the_report_has_the_lengths_and_the_held_out_rows_that_are_trained_on(load):
    rows = [{"text": "a" * length} for length in (3, 5, 5, 20)]
    Path("test.jsonl").write_text('{"text": "aaaaa"}\n{"text": "bbbbb"}\n')
    corpus = load(rows, max_length=10, eval_data="test.jsonl")
    assert corpus.lengths.endswith(
        "4 to 21 tokens, and 6 at the median. max_length: 21 would keep them all"
    )
    assert "1 of the 2 held-out examples also in the training data" in corpus.notes[-1]
    assert load(rows[:1] + rows[2:], eval_fraction=0.5).notes == ()
    assert "1 of the 1 held-out" in load(rows[1:3], eval_fraction=0.5).notes[0]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt"])
def test_encoding_names_one_that_is_not_read_unasked(load, name):
    text = {
        "a.csv": "text\n日本語の文章です\n",
        "a.jsonl": '{"text": "日本語の文章です"}',
        "a.txt": "日本語の文章です",
    }[name]
    Path(name).write_text(text, "utf-8")
    clean = load(name).sha256
    Path(name).write_text(text, "shift_jis")
    with pytest.raises(DataError, match="encoding: cp1251"):
        load(name)
    assert load(name, encoding="shift_jis").sha256 == clean


@st.composite
def conversations(draw):
    """Returns a row in which each piece of text is a word of its own, and which of them count."""
    pieces = {}

    def word(counts):
        pieces[text := f"w{len(pieces)}x"] = counts
        return text

    tools = [
        {"type": "function", "function": {"name": word(False)}}
        for _ in range(draw(st.integers(0, 2)))
    ]
    messages = [{"role": "system", "content": word(False)} for _ in range(draw(st.integers(0, 1)))]
    for left in reversed(range(draw(st.integers(1, 3)))):
        messages.append({"role": "user", "content": word(False)})
        if draw(st.booleans()):
            calls = [
                {"name": word(True), "arguments": {"a": word(True)}}
                for _ in range(draw(st.integers(1, 2)))
            ]
            spelt = [{"type": "function", "function": call} for call in calls]
            messages.append({"role": "assistant", "content": "", "tool_calls": spelt})
            messages += [{"role": "tool", "content": word(False)} for _ in calls]
        counts, kind = (
            not left or draw(st.booleans()),
            draw(st.sampled_from(["plain", "inline", "field"])),
        )
        answer = {"role": "assistant", "content": word(counts), "weight": int(counts)}
        if kind == "inline":
            answer["content"] = f"<think>{word(counts)}</think>{answer['content']}"
        elif kind == "field":
            answer["thinking"] = word(counts)
        messages.append(answer)
    return {"messages": messages, "tools": tools}, pieces


@pytest.mark.parametrize(
    "source", [PLAIN, WHOLE, CUTS_THOUGHTS, NO_SYSTEM, EMPTY_THOUGHT, CHATML], ids=range(6)
)
def test_tokens_are_the_templates_and_each_piece_counts_is_context_or_is_reported(
    source, load, make_tokenizer
):
    tokenizer = make_tokenizer(source)

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(conversations())
    def check(case):
        row, pieces = case
        corpus = load([{"messages": [Q, A]}, row], tokenizer, max_length=2000)
        if len(corpus.train) == 1:
            assert "tool calls that the chat template cannot show" in corpus.notes[0]
            assert "tool_calls" not in source
            return
        tokens, counted = corpus.train[1]
        messages = [m | {"reasoning_content": m.get("thinking")} for m in row["messages"]]
        assert tokens.tolist() == tokenizer.apply_chat_template(
            messages, row["tools"], return_dict=False
        )
        learned, context = tokenizer.decode(tokens[counted]), tokenizer.decode(tokens[~counted])
        missing = [word for word in pieces if word not in learned + context]
        assert bool(missing) == any("the chat template leaves out" in n for n in corpus.notes)
        assert all((word in learned) == pieces[word] for word in pieces.keys() - missing)
        assert "<|im_start|>" not in learned

    check()
