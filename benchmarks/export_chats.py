"""Tuned models in a chat: their prompts, answers and tool calls in llama-server and in Ollama."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from export_families import under_transformers_4
from export_servers import Ollama, llama_server, ollama_server, post, require
from harness import MB, ROOT, Run, recipe
from transformers import AutoModelForCausalLM, AutoTokenizer

import cloud_agents

ASKED = "Remind me to walk the dog on Monday at 9:45."
ANSWERED = '{"task": "walk the dog", "day": "Monday", "time": "9:45"}'
CONVERSATIONS = [
    [("user", ASKED)],
    [("user", "Remind me to call Zoë Müller at the café on Friday at 18:30.")],
    [("user", "Remind me to buy 寿司 and хлеб on Sunday at 7:05.")],
    [("system", "Be brief."), ("user", "Remind me to rest on Tuesday at 13:00.")],
    [("user", ASKED), ("assistant", ANSWERED), ("user", "Remind me to swim on Friday at 6:15.")],
    [("user", "Tell me a story.")],  # It was not taught this, so sampling would show.
]
ANSWER_TOKENS = 48
SEND = {
    "name": "send",
    "description": 'Say "a, b: {c}" to <Zoë> & 寿司, or \\u003c.\nThen stop.',
    "parameters": {
        "type": "object",
        "properties": {
            "to": {"type": "array", "items": {"type": "string"}, "description": "Who."},
            "text": {"type": "string", "description": "What.", "enum": ["a", "b"]},
            "urgency": {"type": "integer", "description": "How soon."},
        },
        "required": ["to", "text"],
    },
}
NOW = {
    "name": "now",
    "description": "The time.",
    "parameters": {"type": "object", "properties": {}},
}
TOOLS = [{"type": "function", "function": function} for function in (SEND, NOW)]


def trained(name: str, folder: Path) -> Run:
    run = Run(recipe(name) | {"show_answers": 0}, folder)
    run.finish()
    return run


class Greedy:
    """This gives transformers' answers, and the number of tokens that it was asked with."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self._model = AutoModelForCausalLM.from_pretrained(folder)

    def answer(self, messages: list[dict], tools: list[dict] | None = None) -> tuple[str, int]:
        asked = self.tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, return_tensors="pt"
        )
        length = asked["input_ids"].shape[1]
        written = self._model.generate(**asked, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        return self.tokenizer.decode(written[0, length:], skip_special_tokens=True), length


def tuned(data: Path, folder: Path) -> None:
    """The README's run, asked in each program with no temperature, and its perplexities."""
    run = trained("train", folder)
    print(under_transformers_4(run.output / "model"))
    for kind in ("f16", "q8_0", "q4_0"):
        cloud_agents.export(folder / kind, gguf=kind, output_dir=run.output)
    greedy = Greedy(run.output / "model")
    with llama_server(folder / "f16") as server, ollama_server(folder) as ollama:
        ollama.load("tuned", folder / "f16")
        for turns in CONVERSATIONS:
            messages = [{"role": role, "content": text} for role, text in turns]
            expected = greedy.answer(messages)
            reply = post(
                server, "/v1/chat/completions", messages=messages, max_tokens=ANSWER_TOKENS
            )
            got = reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]
            require(got == expected, "llama-server", got, expected)
            reply = ollama.ask("/api/chat", {"num_predict": ANSWER_TOKENS}, messages=messages)
            got = reply["message"]["content"], reply["prompt_eval_count"]
            require(got == expected, "Ollama", got, expected)
            print(f"llama-server and Ollama both answer {expected[0]!r}")
    rows = map(json.loads, (data / "gsm8k-test.jsonl").read_text().splitlines())
    (folder / "text").write_text("\n\n".join("\n".join(row.values()) for row in rows))
    perplexities = {}
    for kind in ("f16", "q8_0", "q4_0"):
        file = folder / kind / "model.gguf"
        command = ["llama-perplexity", "-m", file, "-f", folder / "text", "--chunks", "8"]
        said = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        perplexities[kind] = value = float(re.findall(r"PPL = ([\d.]+)", said)[-1])
        change = value / perplexities["f16"] - 1
        print(f"{kind}: {file.stat().st_size / MB:.0f} MB, perplexity {value:.3f} ({change:+.2%})")


def tools(data: Path, folder: Path) -> None:
    """The run of `config/tools.yaml` in Ollama: its prompts, its calls and its other answers."""
    run = trained("tools", folder)
    greedy = Greedy(run.output / "model")
    cloud_agents.export(folder / "f16", gguf=True, output_dir=run.output)
    rows = list(map(json.loads, (ROOT / "config/data/tools-test.jsonl").read_text().splitlines()))
    with ollama_server(folder) as ollama:
        ollama.load("tools", folder / "f16")
        for messages, offered in chats():
            same_prompt(ollama, greedy.tokenizer, messages, offered)
        calls = 0
        for row in rows:
            messages, offered = row["messages"][:1], row["tools"]
            same_prompt(ollama, greedy.tokenizer, messages, offered)
            text, length = greedy.answer(messages, offered)
            got = reply_of(ollama, messages, offered)
            require(got == (expected := (*parsed(text), length)), got, expected)
            calls += len(got[1])
    require(calls > 0, "no call was made")
    print(f"{len(rows)} questions: transformers' prompts and answers, with {calls} tool calls")


def same_prompt(ollama: Ollama, tokenizer, messages: list[dict], tools: list[dict] | None) -> None:
    ours = tokenizer.apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False
    )
    require((theirs := ollama.prompt(messages=messages, tools=tools)) == ours, theirs, ours)


def parsed(text: str) -> tuple[str, list[dict]]:
    calls = re.findall("<tool_call>(.*?)</tool_call>", text, re.DOTALL)
    return text.partition("<tool_call>")[0], list(map(json.loads, calls))


def reply_of(
    ollama: Ollama, messages: list[dict], tools: list[dict]
) -> tuple[str, list[dict], int]:
    reply = ollama.ask("/api/chat", {"num_predict": ANSWER_TOKENS}, messages=messages, tools=tools)
    functions = [call["function"] for call in reply["message"].get("tool_calls", [])]
    calls = [{key: function[key] for key in ("name", "arguments")} for function in functions]
    return reply["message"]["content"], calls, reply["prompt_eval_count"]


def chats() -> Iterator[tuple[list[dict], list[dict] | None]]:
    """Yield conversations and their tools, with each turn that can follow another."""

    def said(role: str, text: str, *calls: tuple[str, dict]) -> dict:
        made = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
        return {"role": role, "content": text} | ({"tool_calls": made} if made else {})

    send, now = ("send", {"to": ["Zoë", "<b>"], "text": 'a, "b"', "urgency": 2}), ("now", {})
    user, answer, result = said("user", "Do it."), said("assistant", "Done."), said("tool", '"ok"')
    call = said("assistant", "", send)
    for first in ([], [said("system", "Be brief.")]):
        yield [*first, user], None
        yield [*first, user, answer, user], None
        yield [*first, user], TOOLS
    yield [user, call, result], TOOLS
    yield [user, call, result, said("assistant", "", now), result, answer, user], TOOLS
    yield [user, answer, user, said("assistant", "At once.", send), result], TOOLS
    yield [user, said("assistant", "", now, send), result, result], TOOLS
