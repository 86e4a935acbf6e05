"""A tiny model that calls tools. Each call is one token, and a call makes its end likely."""

import json
from importlib.resources import files

import torch
from transformers import AutoModelForCausalLM

from cloud_agents.data import load_tokenizer
from tests.support.samples import save_model


def spelt(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_caller(folder, calls):
    """Greedily it makes the first of the calls, and ends its turn."""
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(calls)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.chat_template = (files("cloud_agents.data") / "chatml.jinja").read_text()
    end, ids = tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(calls)
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": end, "num_hidden_layers": 1}
    model = AutoModelForCausalLM.from_pretrained(
        save_model(folder, **sizes, tie_word_embeddings=False)
    )
    with torch.no_grad():
        inputs, head = model.get_input_embeddings().weight, model.lm_head.weight
        inputs[:, :2], head[:, :2] = torch.tensor([1.0, 0.0]), torch.tensor([-2.0, 0.0])
        inputs[ids, 1] = 1
        head[[*ids, *b"123", end], 0] = 0
        head[ids[0], 0], head[end, 1] = 0.08, 0.45
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
