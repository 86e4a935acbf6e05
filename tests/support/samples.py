"""Tiny models and data, made on the spot."""

import json
import random

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from cloud_agents.config import load_settings
from cloud_agents.data import Encoder, load_tokenizer
from cloud_agents.data.conversation import USER, Conversation, Turn
from cloud_agents.engine.placement import Budget, budget_for
from cloud_agents.objectives.sft import NextToken
from cloud_agents.training.loading import load_run
from cloud_agents.training.memory import planner_for
from cloud_agents.work.request import Request
from cloud_agents.work.rows import Leaf, TokenRow

SFT = NextToken()
ROWS = 30
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
}


def tiny_run(data):
    """Two epochs of four steps, the last of them short, with dropout on."""
    return {
        "architecture": {"model_type": "gpt2", "n_layer": 1, "n_head": 2, "n_embd": 64},
        "tokenizer": "bytes",
        "data": data,
        "max_length": 96,
        "eval_fraction": 0.1,
        "batch_size": 1,
        "gradient_accumulation_steps": 2,
        "jobs_per_step": 4,
        "num_epochs": 2,
        "precision": "fp32",
        "agent_threads": 1,
    }


def write_rows(path, count=ROWS):
    """Rows of very unequal length: an answer has from 1 to 70 letters."""
    chance = random.Random(0)
    with path.open("w") as file:
        for index in range(count):
            length = chance.choice([1, 2, 5, 30, 70])
            answer = "".join(chance.choices("abcdef ", k=length - 1)) + "z"
            prompt = f"{index}{'?' * chance.randint(1, 20)}"
            print(json.dumps({"prompt": prompt, "completion": answer}), file=file)
    return path


def save_model(folder, dtype=torch.float32, **changes):
    """A Llama with tied embeddings, whose pad token is its end token."""
    tokens = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": 0}
    config = AutoConfig.for_model(**LLAMA | tokens | {"tie_word_embeddings": True} | changes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    return folder


def save_tokenizer(folder, *, split=True):
    """One of 258 tokens, of a kind that llama.cpp knows. The last is its end token."""
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({text: id for id, text in enumerate(letters)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split)
    core.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)


def pretrained(folder, **changes):
    return {"architecture": None, "tokenizer": None, "model_id": str(folder), **changes}


def encode_prompt(text, tokenizer, config):
    return Encoder(tokenizer, config).prompt(Conversation([Turn(USER, text)]))


def smallest_budget(settings, device):
    """Return the GB at which an agent has to stream all that it can."""
    plan, fingerprint, _ = load_run(load_settings(settings))
    source = fingerprint.source
    needed = planner_for(
        plan.config, source, plan.workload(source), Budget(device, 1e-6)
    ).estimate.needed
    return (budget_for(needed) + 1) / 1e9


def one_leaf(rows, batch_size, job_type="gradient_computation", seed=0, **more):
    return Request(job_type, [Leaf(rows, seed)], batch_size, **more)


def examples(lengths, vocabulary=256):
    """Random rows, of which the last two thirds count."""
    chance = np.random.RandomState(0)
    return [
        TokenRow(chance.randint(1, vocabulary, n).astype(np.int32), np.arange(n) > n // 3)
        for n in lengths
    ]
