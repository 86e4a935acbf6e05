"""chat and generate, against transformers on the exported model."""

import io
import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from cloud_agents.reporting.console import plain
from tests.support.samples import pretrained, save_model

pytestmark = pytest.mark.two_jobs

FLAGS = ("--max-new-tokens", 6)


@pytest.fixture
def answer(lab, tmp_path):
    """Trains a run, and gives transformers' answer to a conversation's texts."""
    base = save_model(tmp_path / "base", initializer_range=0.3)
    lab.add_agent()
    lab.train(**pretrained(base, chat_template="chatml", system_prompt="Be so.", max_steps=1))
    tokenizer = AutoTokenizer.from_pretrained(lab.output / "model")
    model = AutoModelForCausalLM.from_pretrained(lab.output / "model")

    def answer(*texts):
        turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
        asked = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        written = model.generate(**asked, max_new_tokens=FLAGS[1])[0, len(asked["input_ids"][0]) :]
        return tokenizer.decode(written, skip_special_tokens=True)

    return answer


def test_chat_remembers_the_conversation_until_told_to_forget(answer, lab, command, monkeypatch):
    typed = io.BytesIO(b"one\n\ncaf\xe9\ntwo\n/new\ntwo\n/exit\nthree\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(typed, "utf-8"))
    monkeypatch.setattr("cloud_agents.cli.chat.plain", str)
    expected = [answer("one"), answer("one", answer("one"), "two"), answer("two")]
    assert len(set(expected)) == 3
    ended = command("chat", f"output_dir={lab.output}", *FLAGS)
    assert (ended.status, ended.out) == (0, "".join(f"{each}\n" for each in expected))
    assert "That line is not UTF-8" in ended.err


def test_generate_answers_each_prompt_of_a_file_as_it_would_alone(answer, lab, command):
    prompts = ["a", "a much longer one", "größer", *"bcdefgh"]
    Path("asked.txt").write_text("\r\n".join(prompts), "utf-16")
    Path("asked.csv").write_text("\n".join(["question", *prompts]))
    for file in ("asked.txt", "asked.csv"):
        ended = command("generate", "--file", file, f"output_dir={lab.output}", *FLAGS)
        lines = [json.loads(line) for line in ended.out.splitlines()]
        assert [line["answer"] for line in lines] == list(map(answer, prompts)), ended.err
    ended = command("generate", f"output_dir={lab.output}", "a", "max_new_tokens=6")
    assert ended.out == plain(answer("a")) + "\n"
    assert "not UTF-8" in command("generate", "caf\udce9", f"output_dir={lab.output}").err
    ended = command("generate", "--file", "absent.txt", f"output_dir={lab.output}")
    assert (ended.status, "absent.txt" in ended.err) == (2, True)


def test_a_prompt_that_fills_the_context_is_refused_and_not_cut(command, tmp_path):
    base = save_model(tmp_path / "base", max_position_embeddings=16)
    ended = command("generate", "a" * 16, "--checkpoint", 0, f"model_id={base}", "max_length=16")
    assert (ended.status, "has 16 tokens, and the model reads at most 16" in ended.err) == (2, True)
