"""Every answer and its end token count in the loss, and nothing else, whatever the template."""

import pytest

from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError, DataError
from tests.support.samples import encode_prompt


def template(turn, start="", prompt=""):
    return (
        f"{start}{{% for m in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


CHATML = template(
    "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}",
    prompt="{{ '<|im_start|>assistant\n' }}",
)
LLAMA_3 = template(
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content|trim }}<|eot_id|>",
    start="{{ bos_token }}",
    prompt="{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}",
)
GEMMA = template(
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '<start_of_turn>' + m.role.replace('assistant', 'model') + '\n' }}"
    "{{ m.content|trim + '<end_of_turn>\n' }}",
    start="{{ bos_token }}",
    prompt="{{ '<start_of_turn>model\n' }}",
)
LLAMA_2 = template(
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + ' </s>' }}",
    start="{{ bos_token }}",
)
FORGETS_OLD_THOUGHTS = template(
    "{{ m.role + ':' + (m.content if loop.last else m.content.split('</think>')[-1]) }}</s>"
)
WITHOUT_END_TOKEN = template("{{ m.role + ':' + m.content + '\n' }}")


def chat(*contents, roles=("user", "assistant") * 9):
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


TWO_ANSWERS = chat("What is the sum?", "The sum is three.", "And then?", "Then four.")


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize(
    ("source", "end"),
    [(CHATML, "<|im_end|>"), (LLAMA_3, "<|eot_id|>"), (GEMMA, "<end_of_turn>")],
    ids=["ChatML", "Llama 3", "Gemma"],
)
def test_every_answer_and_its_end_token_count_and_nothing_else(
    source, end, style, load, make_tokenizer
):
    tokenizer = make_tokenizer(source, style)
    messages = TWO_ANSWERS["messages"]
    tokens, counted = load([TWO_ANSWERS], tokenizer).train[0]

    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    before_each_answer = [
        tokenizer.apply_chat_template(messages[:turns], tokenize=False, add_generation_prompt=True)
        for turns in (1, 3)
    ]
    expected = tokenizer(whole, add_special_tokens=False)
    expected_counted = []
    for before in before_each_answer:
        first, last = map(expected.char_to_token, (len(before), whole.index(end, len(before))))
        expected_counted += range(first, last + 1)
    assert tokens.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    assert counted.nonzero()[0].tolist() == expected_counted
    assert tokenizer.decode(tokens[counted]) == f"The sum is three.{end}Then four.{end}"


@pytest.mark.parametrize(
    ("source", "row", "expected"),
    [
        (
            CHATML,
            chat("assistant", "assistant"),
            "<|im_start|>user\nassistant<|im_end|>\n"
            "<|im_start|>assistant\n[[assistant<|im_end|>]]\n",
        ),
        (
            GEMMA,
            chat("Be brief.", "Sum?", " three\n", roles=["system", "user", "assistant"]),
            "<s><start_of_turn>user\nBe brief.\n\nSum?<end_of_turn>\n"
            "<start_of_turn>model\n[[three<end_of_turn>]]\n",
        ),
        (
            GEMMA,
            chat("three", roles=["assistant"]),
            "<s><start_of_turn>user\n<end_of_turn>\n<start_of_turn>model\n[[three<end_of_turn>]]\n",
        ),
        (LLAMA_2, chat("Sum?", "three"), "<s>[INST] Sum? [/INST][[ three </s>]]"),
        (
            FORGETS_OLD_THOUGHTS,
            chat("q", "<think>x</think>a", "q", "<think>y</think>b"),
            "user:q</s>assistant:[[a</s>]]user:q</s>assistant:[[<think>y</think>b</s>]]",
        ),
        (
            WITHOUT_END_TOKEN,
            chat("q", "a", "q", "b"),
            "user:q\nassistant:[[a]]\nuser:q\nassistant:[[b\n</s>]]",
        ),
    ],
    ids=["echo", "no system role", "no user turn", "Llama 2", "rewritten turns", "no end token"],
)
def test_answers_are_found_in_awkward_templates(source, row, expected, load, shown, make_tokenizer):
    tokenizer = make_tokenizer(source)
    assert shown(load([row], tokenizer).train, tokenizer) == [expected]


@pytest.mark.parametrize("source", [LLAMA_3, GEMMA, None])
def test_there_is_exactly_one_start_token(source, load, make_tokenizer):
    tokenizer = make_tokenizer(source)
    for tokens, _ in load([TWO_ANSWERS, {"text": "the sum"}], tokenizer).train:
        assert tokens[0] == tokenizer.bos_token_id
        assert tokenizer.bos_token_id not in tokens[1:]


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize(("prompt", "answer"), [("Sum:", "three"), ("the", "me"), ("is", " two")])
def test_without_a_template_nothing_comes_between_prompt_and_answer(
    prompt, answer, style, load, shown, make_tokenizer
):
    tokenizer = make_tokenizer(CHATML, style)
    corpus = load([chat(prompt, answer)], tokenizer, chat_template=False)
    assert shown(corpus.train, tokenizer)[0].endswith(f"{prompt}[[{answer}</s>]]")


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("source", [CHATML, LLAMA_3, GEMMA, LLAMA_2, None])
def test_generation_gets_the_tokens_that_training_puts_before_the_answer(
    source, style, load, make_tokenizer
):
    tokenizer = make_tokenizer(source, style)
    tokens, counted = load([chat("What is the sum?", "three")], tokenizer).train[0]
    before = tokens[: counted.argmax()].tolist()
    assert encode_prompt("What is the sum?", tokenizer, Settings()) == before


def test_a_later_answer_that_is_cut_off_is_reported(load, make_tokenizer):
    tokenizer = make_tokenizer(CHATML)
    whole = len(load([TWO_ANSWERS], tokenizer).train[0].tokens)
    assert load([TWO_ANSWERS], tokenizer, max_length=whole - 1).notes == ()
    assert "1 row cut" in load([TWO_ANSWERS], tokenizer, max_length=whole - 12).notes[0]


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(
    load, shown, make_tokenizer
):
    tokenizer = make_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    assert shown(load([chat("q", "a")], tokenizer).train, tokenizer)[0].startswith("2024-07-26")


def test_a_template_that_fails_is_explained(load, make_tokenizer):
    with pytest.raises(ConfigError, match="chat_template: false"):
        load([TWO_ANSWERS], make_tokenizer("{% broken"))
    one_turn = "{% if messages[2] %}{{ raise_exception('One turn only') }}{% endif %}" + CHATML
    with pytest.raises(DataError, match=r"line 1: .* One turn only"):
        load([TWO_ANSWERS], make_tokenizer(one_turn))
