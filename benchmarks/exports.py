"""Exported models in llama.cpp, in Ollama and under transformers 4, against transformers 5.

It needs `llama-server`, `llama-perplexity` and `ollama` on the PATH, and in `OLDER_PYTHON` a Python
with transformers 4.57. It exits 1 at the first difference.
"""

import subprocess
import sys
from pathlib import Path

from cloud_agents.system.libraries import quieten

quieten()

from export_chats import tools, tuned  # noqa: E402
from export_families import families  # noqa: E402
from export_models import tokenizer_of  # noqa: E402
from harness import MB, Run, llama, run_parts, saved  # noqa: E402

PEAK = """
import sys
from cloud_agents.cli.entry import execute
assert execute(sys.argv[1:]) == 0
print([line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line][0])
"""


def memory(data: Path, folder: Path) -> None:
    """The export's peak on the Llama of 309M weights, above that on one of next to none."""
    job = {"max_length": 8, "batch_size": 1, "jobs_per_step": 1, "max_steps": 1, "agents": 1}
    sizes = llama(data, layers=2, width=32, mlp=64), llama(data, layers=24, width=1024, mlp=2816)
    (tokenizer := tokenizer_of("qwen2", "")).save_pretrained(folder / "tokenizer")
    job["tokenizer"] = str(folder / "tokenizer")
    for way in ("full", "lora"):
        peaks = []
        for number, config in enumerate(sizes):
            place, config["architecture"]["vocab_size"] = folder / f"{way}-{number}", len(tokenizer)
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
    run_parts(__doc__, families, tuned, tools, memory)
