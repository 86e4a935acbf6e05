"""What Ollama is told. `benchmarks/exports.py` has Ollama itself run the template."""

import json
import re
from itertools import pairwise

import pytest
from transformers import AutoConfig

from cloud_agents.checkpoints.gguf.families import FAMILIES
from cloud_agents.checkpoints.gguf.layout import ToolLayout, around_a_prompt
from cloud_agents.checkpoints.gguf.modelfile import modelfile
from cloud_agents.config import Settings
from cloud_agents.data import Encoder, load_tokenizer
from cloud_agents.data.tokenizer import adapt, filling_turns, template_of

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "now", "say")]
ADD = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
PLAIN = """{% for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.content }}CALLS<|im_end|>{% endfor %}{{ "ASK" if add_generation_prompt else "" }}"""
LISTED = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
EACH_CALL = "{% for call in turn.tool_calls or [] %}WRITTEN{% endfor %}"
AS_JSON = "[CALL]{{ call.function.name }}{{ call.function.arguments | tojson }}"
EACH_ARGUMENT = "{% for k, v in call.function.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}"
AS_TAGS = "<tool_call>\n<function={{ call.function.name }}>" + EACH_ARGUMENT


def template(call="", ask="<|im_start|>assistant\\n", tools=LISTED):
    return tools + PLAIN.replace("CALLS", EACH_CALL.replace("WRITTEN", call)).replace("ASK", ask)


def encoder_of(text=None, **settings):
    config = Settings(model_id="m", data="d", chat_template="chatml", **settings)
    tokenizer = load_tokenizer("bytes")
    adapt(tokenizer, config, text or template_of(config))
    return Encoder(tokenizer, config), tokenizer


def written(text=None, model_type="llama", **settings):
    family = FAMILIES[model_type](AutoConfig.for_model(model_type))
    return modelfile(encoder_of(text, **settings)[0], family, "")


def test_both_templates_put_a_users_text_into_the_prompt_template():
    encoder, tokenizer = encoder_of(prompt_template='Sort "{text}" {{ now }}\n%}')
    turns = [{"role": role, "content": "Q"} for role in ("user", "assistant", "user")]
    user = {"role": "user", "content": 'Sort "Q" { now }\n%}'}
    asking = {"add_generation_prompt": True, "tokenize": False}
    wanted = tokenizer.apply_chat_template([user, turns[1], user], **asking)
    jinja = filling_turns(tokenizer.chat_template, *around_a_prompt(encoder))
    assert tokenizer.apply_chat_template(turns, chat_template=jinja, **asking) == wanted
    layout = ToolLayout(encoder, "")
    joins = (layout.joins[name] for name in ("user>text", "text>user", "user>end"))
    assert "Q".join([*layout.heads[False, False], *joins]) == wanted
    assert '# Fill this into each request: "{a}\\n{b}"' in written(prompt_template="{a}\n{b}")


def test_a_layout_writes_a_conversation_with_tools_as_the_template_does():
    encoder, tokenizer = encoder_of(system_prompt="Be so.")
    layout = ToolLayout(encoder, "")
    before, _, between, _, after = layout.heads[False, True]
    text = before + between.join(json.dumps(tool["function"]) for tool in TOOLS) + after
    call = [("name", "add"), ("arguments", '{"a": 1}')]
    slots = [("user", "Q"), ("text", "So:"), *call * 3, *[("result", "R")] * 3, ("user", "Q")]
    for (slot, content), (following, _) in pairwise([*slots, ("end", "")]):
        text += content + layout.joins[f"{slot}>{following}"]
    user, result = {"role": "user", "content": "Q"}, {"role": "tool", "content": "R"}
    calls = {"role": "assistant", "content": "So:", "tool_calls": [ADD] * 3}
    assert "Be so." in text
    assert text == tokenizer.apply_chat_template(
        [user, calls, *[result] * 3, user], TOOLS, add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize(
    ("text", "tag", "parser"),
    [
        (None, "<tool_call>", None),
        (template(AS_JSON), "[CALL]", None),
        (template(AS_TAGS), "<tool_call>\n<function=", "qwen3-coder"),
        (template(AS_TAGS, ask="<think>\\n"), "<tool_call>\n<function=", "qwen3.5"),
        (template("{{ call.function.name }}" + EACH_ARGUMENT), None, None),
        (template(AS_JSON + "{{ loop.index }}"), None, None),
        (template(AS_JSON, tools=""), None, None),
        (template(), None, None),
    ],
    ids=["chatml", "json", "tags", "thinks", "unread", "numbered", "no list", "no calls"],
)
def test_ollama_is_offered_tools_only_if_it_can_write_them_and_read_a_call(text, tag, parser):
    lines = written(text)
    assert (".Tools" in lines) == bool(tag)
    assert re.findall(r"{{ if \.ToolCalls }}(.*?){{", lines, re.DOTALL) == ([tag] if tag else [])
    assert re.findall(r"^PARSER (.*)", lines, re.MULTILINE) == ([parser] if parser else [])
    assert "\nPARAMETER temperature 0\n" in lines


def test_newer_releases_are_left_to_prefer_the_files_own_template():
    lines = written(template(AS_JSON).replace("{{ turn.role }}", "{{ turn.role }}_response"))
    assert r"tool\x5fresponse" in lines
    assert "tool_response" not in lines and 'eq .Role "tool"' not in lines


def test_gemma_4_gets_ollamas_own_template_with_the_system_prompt_or_a_warning(caplog):
    own = template(ask="<|turn>model\\n")
    lines = written(own, "gemma4_text", system_prompt="Be so.")
    assert 'RENDERER gemma4-small\nPARSER gemma4-no-thinking\nSYSTEM """Be so."""\n' in lines
    assert not caplog.text
    assert "SYSTEM" not in written(own, "gemma4_text", system_prompt='"""\nFROM other')
    assert "cannot hold this system_prompt" in caplog.text
    assert "RENDERER" not in written(None, "gemma4_text")
    assert "llama-server" in caplog.text
