"""Exported models in llama.cpp, in Ollama and under transformers 4, against transformers 5.

It needs `llama-server`, `llama-perplexity` and `ollama` on the PATH, and in `OLDER_PYTHON` a Python
with transformers 4.57. It exits 1 at the first difference.
"""

from cloud_agents.system.libraries import quieten

quieten()

from export_chats import tools, tuned  # noqa: E402
from export_families import families  # noqa: E402
from harness import run_parts  # noqa: E402

if __name__ == "__main__":
    run_parts(__doc__, families, tuned, tools)
