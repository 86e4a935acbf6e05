"""The classifier recipe, many labels, a file on a pool, documents, and the OpenAI client.

`serving` needs `ollama` and `llama-server` on the PATH.
"""

import csv
import json
import os
import re
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median

import matplotlib
import yaml
from export_servers import Ollama, llama_server, require, served
from harness import COMMAND, MB, SLEEPY, Config, Run, llama, run_parts
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from openai import OpenAI
from pool import QUIET, pool_in
from sklearn.metrics import accuracy_score, f1_score

import cloud_agents

ROOT = Path(__file__).parents[1]
THINGS = [
    "card",
    "transfer",
    "top_up",
    "refund",
    "pin",
    "account",
    "statement",
    "exchange_rate",
    "cash",
    "payee",
    "loan",
]
TROUBLES = ["arrival", "not_working", "limit", "fee", "declined", "pending", "wrong_amount"]
READING = """
import sys, time
from cloud_agents.config import Settings
from cloud_agents.data import load_tokenizer, prepare
tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
prepare(Settings(data=sys.argv[1] + "/0.*"), tokenizer, vocab_size=2**20)  # For its imports.
began = time.monotonic()
rows = len(prepare(Settings(data=sys.argv[1], eval_fraction=0), tokenizer, vocab_size=2**20).train)
peak = [line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line][0]
print(rows, time.monotonic() - began, peak)
"""


def classifier(**changes: object) -> Config:
    text = (ROOT / "config/classify.yaml").read_text().replace("config/data", f"{ROOT}/config/data")
    return yaml.safe_load(text) | changes


def recipe(_: Path, folder: Path) -> None:
    for seed in range(3):
        run = Run(classifier(seed=seed), folder / str(seed))
        summary, seconds = run.finish(), time.monotonic() - run.started
        answers = cloud_agents.evaluate(output_dir=run.output)["answers"]
        sides = [each["reference"] for each in answers], [each["answer"] for each in answers]
        first = run.lines()[0]["scores"]["accuracy"]
        print(
            f"seed {seed}: {seconds:.0f} s, from {first:.3f} to {summary['scores']}; scikit-learn "
            f"{accuracy_score(*sides)}, {f1_score(*sides, average='macro')}"
        )


def many_labels(_: Path, folder: Path) -> None:
    """The model is tuned first, so that its free answers are as short as the labels."""
    with (folder / "rows.csv").open("w") as file:
        rows = [
            (f"{start} my {thing}: {trouble}".replace("_", " "), f"{thing}_{trouble}")
            for start in ("Help with", "A question on", "About", "It is", "Please see to")
            for thing, trouble in product(THINGS, TROUBLES)
        ]
        csv.writer(file).writerows([("text", "label"), *rows])
    short = {"data": str(folder / "rows.csv"), "eval_data": None, "eval_fraction": 0}
    run = Run(classifier(**short, num_epochs=1, metric_for_best_model="eval_loss"), folder)
    run.finish()
    free = {"labels": None, "scores": "exact", "columns": {"prompt": "text", "completion": "label"}}
    ways, texts = {"77 labels": {}, "free": free | {"max_new_tokens": 12}}, [r[0] for r in rows]
    seconds: dict[str, list[float]] = {}
    for _, (name, changes) in product(range(3), ways.items()):
        began = time.monotonic()
        found = cloud_agents.evaluate(short["data"], output_dir=run.output, **changes)
        between = time.monotonic()
        cloud_agents.generate(texts, output_dir=run.output, **changes)
        seconds.setdefault(f"evaluate, {name}", []).append(between - began)
        seconds.setdefault(f"generate, {name}", []).append(time.monotonic() - between)
        print(name, found["scores"])
    for name, own in seconds.items():
        print(f"{name}: {median(own):.1f} s for {len(rows)} rows")


def on_a_pool(data: Path, folder: Path) -> None:
    """Simulated machines on a standing pool answer 2,000 questions. The whole command is timed."""
    run = Run(
        llama(data, layers=1, width=32, mlp=64) | {"max_length": 1024, "max_steps": 1}, folder
    )
    run.finish()
    (wait := folder / "wait").write_text("1e-4")
    generate = [*COMMAND, "generate", "--file", data / "gsm8k-train.jsonl", "max_new_tokens=16"]
    generate += [f"output_dir={run.output}", "agents=0"]
    here, seconds = subprocess.check_output(generate, stderr=subprocess.DEVNULL), []
    with pool_in(folder) as (_, token), ExitStack() as stack:
        for count in (1, 2):
            words = [*SLEEPY, wait, "--threads", "1", "--join", token, "--name", f"m{count}"]
            stack.callback(stack.enter_context(subprocess.Popen(words, **QUIET)).terminate)
            status = [*COMMAND, "status", "--json"]
            while len(json.loads(subprocess.check_output(status))["agents"]) < count:
                time.sleep(1)
            began = time.monotonic()
            there = subprocess.check_output([*generate, "--pool"], stderr=subprocess.DEVNULL)
            seconds.append(time.monotonic() - began)
            require(there == here, "the answers")
            print(
                f"{count}: {seconds[-1]:.1f} s, {seconds[0] / seconds[-1]:.2f} times, same answers"
            )
    del os.environ["CLOUD_AGENTS_HOME"]


def write_documents(folder: Path, number: int, lines: list[str]) -> None:
    (folder / f"{number}.rst").write_text("\n".join(lines))
    (folder / f"{number}.html").write_text("".join(f"<p>{line}</p>" for line in lines))
    body = "".join(f"<w:p><w:r><w:t>{line}</w:t></w:r></w:p>" for line in lines)
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(folder / f"{number}.docx", "w") as file:
        text = f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>'
        file.writestr("word/document.xml", text)
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(folder / f"{number}.pdf") as pages:
        for start in range(0, len(lines), 50):
            figure = Figure((8, 11))
            figure.text(0.1, 0.05, "\n".join(lines[start : start + 50]))
            pages.savefig(figure)


def documents(data: Path, folder: Path) -> None:
    """Each has 150 lines of Shakespeare, and a quarter of them are of each format."""
    text = (data / "tinyshakespeare.txt").read_text()
    lines = list(filter(None, re.sub("[&$]", "", text).splitlines()))
    for count in (80, 800):
        (place := folder / str(count)).mkdir()
        for number in range(count // 4):
            write_documents(place, number, lines[150 * number :][:150])
        cache = os.environ | {"CLOUD_AGENTS_CACHE": str(folder / f"cache-{count}")}
        printed = subprocess.check_output([sys.executable, "-c", READING, place], env=cache)
        rows, seconds, peak = map(float, printed.split())
        print(f"{count} documents: {rows:.0f} windows, {seconds:.1f} s, {1024 * peak / MB:.0f} MB")


def serving(_: Path, folder: Path) -> None:
    """The `openai` client gets the answers of `generate`, from each server of the manual."""
    run = Run(config := classifier(num_epochs=1), folder)
    run.finish()
    with (ROOT / "config/data/support/test.csv").open() as file:
        texts = [row["text"] for row in csv.DictReader(file)][:20]
    ours = cloud_agents.generate(texts, output_dir=run.output, labels=None)
    export = cloud_agents.export(folder / "gguf", gguf="f16", output_dir=run.output)

    def compare(server: str, address: object, model: str, prompts: list[str]) -> None:
        chats = OpenAI(base_url=f"{address}/v1", api_key="unused").chat.completions
        asked = ([{"role": "user", "content": prompt}] for prompt in prompts)
        replies = (chats.create(model=model, messages=each, temperature=0) for each in asked)
        require([reply.choices[0].message.content for reply in replies] == ours, server)
        print(f"{server}: the same {len(ours)} answers")

    with served(["ollama", "serve"], folder, "/") as client:
        Ollama(client, folder).load("my-model", export)
        compare("Ollama", client.base_url, "my-model", texts)
    with llama_server(export) as client:
        compare("llama-server", client.base_url, "my-model", texts)
    model = str(run.output / "model")
    words = ["transformers", "serve", model, "--host", "127.0.0.1", "--port", "PORT"]
    with served(words, folder, "/health") as client:
        filled = [config["prompt_template"].format(prompt=text) for text in texts]
        compare("transformers serve", client.base_url, model, filled)


if __name__ == "__main__":
    run_parts(__doc__, recipe, many_labels, on_a_pool, documents, serving)
