"""Each family after a LoRA run, in llama.cpp, in Ollama and under transformers 4."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import yaml
from export_models import FAMILIES, ORIGINAL, TEXTS, WITH_MARKS, load_model, save_model
from export_servers import Ollama, llama_server, ollama_server, post, require
from harness import COMMAND
from transformers import AutoTokenizer

import cloud_agents

LIMIT = 0.01
OLLAMA_LIMIT = 0.02  # Its cache of keys and values has half precision at best.
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
LONG = ("--ctx-size", "1024", "--override-kv", "phi3.context_length=int:1024")
GEMMA_4_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<|turn>{{ turn.role.replace('assistant', 'model') }}"
    "{{ '\\n' + turn.content + '<turn|>\\n' }}"
    "{% endfor %}{{ '<|turn>model\\n' if add_generation_prompt else '' }}"
)
READ = """
import json, sys, torch, transformers
folder, texts, tokens, logits = sys.argv[1], json.loads(sys.argv[2]), None, None
config = json.load(open(folder + "/config.json"))
if config.get("text_config", config)["model_type"] in transformers.CONFIG_MAPPING:
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    kind = "AutoModelForImageTextToText" if "text_config" in config else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(folder, attn_implementation="eager")
    logits = model(torch.tensor(tokens[:1])).logits.tolist()
print(json.dumps([transformers.__version__, tokens, logits]))
"""


def families(data: Path, folder: Path) -> None:
    """A tiny model of each, tuned with added tokens: its tokens, and its next tokens' chances."""
    text = (data / "tinyshakespeare.txt").read_text()[:50_000]
    for name in FAMILIES:
        save_model(name, text, folder / name)
    rows = [{"prompt": line, "completion": line.upper()} for line in text.split("\n")[:9] if line]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "gemma4.jinja").write_text(GEMMA_4_TEMPLATE)
    gemma_4 = [name for name in FAMILIES if name.startswith("gemma4")]
    sweep(folder, [name for name in FAMILIES if name not in gemma_4], chat_template="chatml")
    sweep(folder, gemma_4, chat_template="gemma4.jinja", special_tokens=["<|turn>", "<turn|>"])
    runs = {name: next(folder.glob(f"runs-*/model_id-{name}")) for name in FAMILIES}
    with ollama_server(folder) as ollama:
        for name, run in runs.items():
            cloud_agents.export(run / "gguf", gguf=True, output_dir=run)
            print(f"{name}: {compared(name, run, text, ollama)}")
    for name, run in runs.items():
        print(f"{name}: {under_transformers_4(run / 'model')}")


def sweep(folder: Path, names: list[str], **more: object) -> None:
    settings = {"data": "rows.json", "lora": True, "system_prompt": "Shout.", "max_length": 200}
    settings |= {"max_steps": 1, "learning_rate": 0.01, "warmup_steps": 0, "agents": 1}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings | more))
    words = [
        "--config",
        "config.yaml",
        f"model_id={','.join(names)}",
        f"output_dir=runs-{names[0]}",
    ]
    ended = subprocess.run([*COMMAND, "sweep", *words], cwd=folder, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr)


def compared(name: str, run: Path, text: str, ollama: Ollama) -> str:
    tokenizer, model = AutoTokenizer.from_pretrained(run / "model"), load_model(run / "model")
    texts = [*TEXTS, text[:200]]
    gap = llama_cpp_gap(run, model, tokenizer, texts + WITH_MARKS.get(FAMILIES[name][1], []))
    if "long_factor" in FAMILIES[name][2].get("rope_parameters", {}):
        require(len(tokenizer(text[:1000]).input_ids) > FAMILIES[name][2][ORIGINAL], name)
        gap = max(gap, llama_cpp_gap(run, model, tokenizer, [text[:1000]], *LONG))
    require(gap < LIMIT, name, gap)
    ollama.load(name, run / "gguf")
    if FAMILIES[name][0].startswith(("gemma3", "gemma4")):
        # Ollama runs these with code of its own, whose sliding window is one token wider.
        model.config.get_text_config().sliding_window += 1
    in_ollama = ollama_gap(ollama, model, tokenizer, texts)
    require(in_ollama < OLLAMA_LIMIT, name, "Ollama", in_ollama)
    return f"the same tokens, and log-probabilities within {gap:.4f}; in Ollama {in_ollama:.4f}"


def llama_cpp_gap(run: Path, model, tokenizer, texts: list[str], *flags: str) -> float:
    """Compare the 20 likeliest tokens at each of 8 steps, so that the caches are read too."""
    gaps = []
    with llama_server(run / "gguf", *EXACT, *flags) as server:
        for text in texts:
            messages = [{"role": "user", "content": text}]
            shown = post(server, "/apply-template", messages=messages)["prompt"]
            ids = post(server, "/tokenize", content=shown, add_special=True)["tokens"]
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            require(ids == expected["input_ids"], run.name, ids, expected["input_ids"])
            # The grammar keeps a random model from ending, or from writing half a letter.
            asked = {"prompt": ids, "n_predict": 8, "n_probs": 20, "grammar": "root ::= [a-z]{99}"}
            steps = post(server, "/completion", **asked)["completion_probabilities"]
            logits = model(torch.tensor([ids + [step["id"] for step in steps]])).logits[0]
            for step, ours in zip(steps, logits[len(ids) - 1 : -1].log_softmax(1), strict=True):
                gaps += [abs(top["logprob"] - ours[top["id"]]) for top in step["top_logprobs"]]
    return float(max(gaps))


def ollama_gap(ollama: Ollama, model, tokenizer, texts: list[str]) -> float:
    """It tells no ids, so this compares the number of tokens, and the 20 highest chances."""
    gaps = []
    for text in texts:
        messages = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        asked = {"messages": messages, "format": "json", "logprobs": True, "top_logprobs": 20}
        reply = ollama.ask("/api/chat", {"num_predict": 1}, **asked)
        require((count := reply["prompt_eval_count"]) == len(ids), "Ollama", count, len(ids))
        theirs = torch.tensor([top["logprob"] for top in reply["logprobs"][0]["top_logprobs"]])
        ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(20).values
        gaps.append((theirs - ours).abs().max().item())
    return max(gaps)


def under_transformers_4(folder: Path) -> str:
    command = [os.environ["OLDER_PYTHON"], "-I", "-c", READ, str(folder), json.dumps(TEXTS)]
    version, tokens, logits = json.loads(subprocess.check_output(command))
    if tokens is None:
        return f"transformers {version} lacks this type"
    require(tokens == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids, folder, tokens)
    gap = (load_model(folder)(torch.tensor(tokens[:1])).logits - torch.tensor(logits)).abs().max()
    require(gap <= 1e-4, folder, gap)
    return f"under transformers {version}, the same tokens, and logits within {gap:.1e}"
