"""Time and peak memory of tokenising, from 10 MB to 100 MB of text.

    python benchmarks/tokenising.py tinyshakespeare.txt

The sample is repeated to each size. Each size is measured in a new process, with an empty cache
and one thread.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from cloud_agents.config import Settings

MEGABYTE = 1_000_000
ROW_CHARACTERS = 1000


class Measurement(NamedTuple):
    examples: int
    seconds: float
    cached_seconds: float
    peak_before: int
    peak: int


def write_repeated(sample: str, path: Path, size: int) -> None:
    pieces = [sample[at : at + ROW_CHARACTERS] for at in range(0, len(sample), ROW_CHARACTERS)]
    if path.suffix == ".jsonl":
        pieces = [json.dumps({"text": piece}) + "\n" for piece in pieces]
    with path.open("wb") as file:
        for piece in cycle(pieces):
            if file.tell() >= size:
                break
            file.write(piece.encode())


def peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(path: Path, tokenizer_name: str) -> Measurement:
    os.environ["CLOUD_AGENTS_CACHE"] = str(path.parent / "cache")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # A child starts with its parent's peak, so the parent must not import transformers.
    from cloud_agents.data import load_tokenizer, prepare

    tokenizer = load_tokenizer(tokenizer_name)
    peak_before, seconds = peak_memory(), []
    for _ in ("tokenising", "from the cache"):
        start = time.perf_counter()
        corpus = prepare(Settings(data=str(path)), tokenizer, vocab_size=len(tokenizer))
        seconds.append(time.perf_counter() - start)
    return Measurement(len(corpus.train), seconds[0], seconds[1], peak_before, peak_memory())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sample", type=Path, help="a UTF-8 text file")
    parser.add_argument("--tokenizer", default=Settings().model_id)
    parser.add_argument("--format", choices=["txt", "jsonl"], default="txt")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100])
    arguments = parser.parse_args()
    sample = arguments.sample.read_text(encoding="utf-8")

    print("| input | examples | seconds | from the cache | peak MB before | peak MB after |")
    print("|---|---|---|---|---|---|")
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"data.{arguments.format}")
            write_repeated(sample, path, megabytes * MEGABYTE)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(measure, path, arguments.tokenizer).result()
        print(
            f"| {megabytes} MB `{path.suffix}` | {result.examples:,} | {result.seconds:.1f} "
            f"| {result.cached_seconds:.2f} | {result.peak_before / MEGABYTE:.0f} "
            f"| {result.peak / MEGABYTE:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
