"""Exported models in llama.cpp, in Ollama and under transformers 4, against transformers 5.

It needs `llama-server`, `llama-perplexity` and `ollama` on the PATH, and in `OLDER_PYTHON` a Python
with transformers 4.57. It exits 1 at the first difference.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import torch
import yaml
from harness import COMMAND, MB, Run, llama, run_parts, saved
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import cloud_agents
from cloud_agents.checkpoints.gguf.vocabulary import SPACE, SPLITS
from cloud_agents.system.libraries import quieten

quieten()

ROOT = Path(__file__).parents[1]
ASKED = "Remind me to walk the dog on Monday at 9:45."
ANSWERED = '{"task": "walk the dog", "day": "Monday", "time": "9:45"}'
CONVERSATIONS = [
    [("user", ASKED)],
    [("user", "Remind me to call Zoë Müller at the café on Friday at 18:30.")],
    [("user", "Remind me to buy 寿司 and хлеб on Sunday at 7:05.")],
    [("system", "Be brief."), ("user", "Remind me to rest on Tuesday at 13:00.")],
    [("user", ASKED), ("assistant", ANSWERED), ("user", "Remind me to swim on Friday at 6:15.")],
]
TEXTS = ["  We'LL pay 12345 ducats,\n\n  my lord!", "naïve Größe: 寿司 и хлеб 🙂\t<|im_end|>so"]
SIZES = {"num_hidden_layers": 6, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.12}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
WINDOWED = {"sliding_window": 8, "query_pre_attn_scalar": 32}
GEMMA_3 = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
# The model's type, its tokenizer's kind, and what else is particular to it.
FAMILIES = {
    "llama2": ("llama", "prefixed", {}),
    "llama3": ("llama", "llama-bpe", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "mistral": ("mistral", "tekken", {"sliding_window": None}),
    "smollm3": ("smollm3", "llama-bpe", {}),
    "qwen2": ("qwen2", "qwen2", {"head_dim": 16}),
    "qwen3": ("qwen3", "qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "gemma": ("gemma", "spaces", {}),
    "gemma2": ("gemma2", "spaces", WINDOWED | {"final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", "spaces", WINDOWED | {"rope_parameters": GEMMA_3}),
}
READ = """
import json, sys, torch, transformers
tokens = [transformers.AutoTokenizer.from_pretrained(sys.argv[1])(t).input_ids for t in {texts}]
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], attn_implementation="eager")
logits = model(torch.tensor(tokens[:1])).logits.tolist()
print(json.dumps([transformers.__version__, tokens, logits]))
"""
PEAK = """
import sys
from cloud_agents.cli.entry import execute
assert execute(sys.argv[1:]) == 0
print([line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line][0])
"""


def require(holds: bool, *what: object) -> None:
    if not holds:
        sys.exit(f"they differ: {what}")


@contextmanager
def served(words: list[str], folder: Path, ready: str) -> Iterator[httpx.Client]:
    """Start a server on loopback. `PORT` among the words stands for its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    own = {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    command = [word.replace("PORT", port) for word in words]
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | own)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get(ready).is_success:
                        break
                time.sleep(0.1)
            else:
                sys.exit((folder / "server.log").read_text())
            yield client
    finally:
        server.terminate()
        server.wait()


def llama_server(folder: Path):
    words = ["llama-server", "-m", str(folder / "model.gguf"), "--port", "PORT"]
    return served(words, folder.parent, "/health")


def under_transformers_4(folder: Path) -> str:
    command = [os.environ["OLDER_PYTHON"], "-I", "-c", READ.format(texts=TEXTS), str(folder)]
    version, tokens, logits = json.loads(subprocess.check_output(command))
    require(tokens == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids, folder, tokens)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    ours = model(torch.tensor(tokens[:1])).logits
    gap = (ours - torch.tensor(logits)).abs().max().item()
    require(gap <= 1e-4, folder, gap)
    return f"under transformers {version}, the same tokens, and logits within {gap:.1e}"


def tuned(data: Path, folder: Path) -> None:
    """The README's run, asked in each program, and its perplexity in each type."""
    recipe = yaml.safe_load((ROOT / "config/train.yaml").read_text())
    run = Run(recipe | {"data": str(ROOT / recipe["data"]), "show_answers": 0}, folder)
    run.finish()
    print(under_transformers_4(run.output / "model"))
    for kind in ("f16", "q8_0", "q4_0"):
        cloud_agents.export(folder / kind, gguf=kind, output_dir=run.output)
    tokenizer = AutoTokenizer.from_pretrained(run.output / "model")
    model = AutoModelForCausalLM.from_pretrained(run.output / "model")
    with (
        llama_server(folder / "f16") as server,
        served(["ollama", "serve"], folder, "/") as ollama,
    ):
        create = ["ollama", "create", "tuned", "-f", str(folder / "f16/Modelfile")]
        host = {"OLLAMA_HOST": str(ollama.base_url), "HOME": str(folder)}
        subprocess.run(create, env=os.environ | host, check=True, capture_output=True)
        for turns in CONVERSATIONS:
            messages = [{"role": role, "content": text} for role, text in turns]
            asked = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
            length = asked["input_ids"].shape[1]
            written = model.generate(**asked, max_new_tokens=99, do_sample=False)[0, length:]
            expected = tokenizer.decode(written, skip_special_tokens=True), "stop", length
            for client in (server, ollama):
                body = {"model": "tuned", "messages": messages, "temperature": 0, "max_tokens": 99}
                reply = client.post("/v1/chat/completions", json=body).json()
                choice, count = reply["choices"][0], reply["usage"]["prompt_tokens"]
                got = choice["message"]["content"], choice["finish_reason"], count
                require(got == expected, client.base_url, got, expected)
            print(f"llama-server and Ollama both answer {expected[0]} and stop")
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


def tokenizer_of(kind: str, text: str) -> PreTrainedTokenizerFast:
    """Train a small one that splits its text as the family's does."""
    special, size = ["<unk>", "<s>", "</s>"], 700
    if kind in SPLITS.values():
        pattern = next(steps[0] for steps, name in SPLITS.items() if name == kind)
        core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
        core.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
        )
        core.train_from_iterator([text], trainer)
    else:
        words = Tokenizer(models.BPE())
        words.pre_tokenizer = pre_tokenizers.Metaspace()
        tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=tokens, show_progress=False)
        words.train_from_iterator(text.split(), trainer)
        found = json.loads(words.to_str())["model"]
        merges = [tuple(pair) for pair in found["merges"]]
        core = Tokenizer(models.BPE(found["vocab"], merges, unk_token="<unk>", byte_fallback=True))
        prefix = [normalizers.Prepend(SPACE)] * (kind == "prefixed")
        core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        core.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    if kind != "qwen2":
        core.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def families(data: Path, folder: Path) -> None:
    """A tiny model of each, tuned with added tokens: its tokens, and its next token's chances."""
    text = (data / "tinyshakespeare.txt").read_text()[:50_000]
    for name, (model_type, kind, particular) in FAMILIES.items():
        (tokenizer := tokenizer_of(kind, text)).save_pretrained(folder / name)
        tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
        sizes = SIZES | tokens | {"pad_token_id": None, "max_position_embeddings": 256}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **sizes | particular)
        )
        for vector in (each for each in model.parameters() if each.dim() == 1):
            vector.data += 0.2 * torch.randn_like(vector)
        model.save_pretrained(folder / name)
    rows = [{"prompt": line, "completion": line.upper()} for line in text.split("\n")[:9] if line]
    (folder / "rows.json").write_text(json.dumps(rows))
    settings = "data=rows.json chat_template=chatml lora=true max_steps=1 max_length=200 agents=1"
    sweep = [*COMMAND, "sweep", f"model_id={','.join(FAMILIES)}", *settings.split(), "output_dir=o"]
    subprocess.run(sweep, cwd=folder, check=True, capture_output=True)
    for name in FAMILIES:
        (run,) = folder.glob(f"o/*{name}")
        tokenizer = AutoTokenizer.from_pretrained(run / "model")
        model = AutoModelForCausalLM.from_pretrained(run / "model", attn_implementation="eager")
        gap = 0.0
        with llama_server(cloud_agents.export(run / "gguf", gguf=True, output_dir=run)) as server:
            for each in (*TEXTS, text[:200]):
                messages = [{"role": "user", "content": each}]
                shown = server.post("/apply-template", json={"messages": messages}).json()["prompt"]
                ids = server.post("/tokenize", json={"content": shown, "add_special": True}).json()
                expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
                require((ids := ids["tokens"]) == expected["input_ids"], name, ids, expected)
                body = {"prompt": ids, "n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"'}
                reply = server.post("/completion", json=body).json()["completion_probabilities"]
                ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).tolist()
                gap = max(
                    gap, *(abs(t["logprob"] - ours[t["id"]]) for t in reply[0]["top_logprobs"])
                )
        require(gap < 0.03, name, gap)
        print(f"{name}: in llama.cpp, the same tokens, and log-probabilities within {gap:.3f};")
        print(f"  {under_transformers_4(run / 'model')}")


def memory(data: Path, folder: Path) -> None:
    """The export's peak on the Llama of 309M weights, above that on one of next to none."""
    job = {"max_length": 8, "batch_size": 1, "jobs_per_step": 1, "max_steps": 1, "agents": 1}
    sizes = llama(data, layers=2, width=32, mlp=64), llama(data, layers=24, width=1024, mlp=2816)
    tokenizer_of("qwen2", "").save_pretrained(folder / "tokenizer")
    job["tokenizer"] = str(folder / "tokenizer")
    for way in ("full", "lora"):
        peaks = []
        for number, config in enumerate(sizes):
            place, config["architecture"]["vocab_size"] = folder / f"{way}-{number}", 259
            run = Run((config if way == "full" else saved(config, place / "base")) | job, place)
            run.finish()
            peaks.append({})
            for flags in ("--gguf=f16", "--gguf=q4_0", "--dtype=bf16"):
                command = [sys.executable, "-c", PEAK, "export", flags, f"output_dir={run.output}"]
                peaks[-1][flags] = 1024 * int(subprocess.check_output(command).split()[-1]) / MB
        whole = (run.output / "model/model.safetensors").stat().st_size / MB
        for flags, bare in peaks[0].items():
            above = peaks[1][flags] - bare
            print(f"{way} {flags}: {above:.0f} MB above {bare:.0f}, {above / whole:.0%} of fp32")


if __name__ == "__main__":
    run_parts(__doc__, families, tuned, memory)
