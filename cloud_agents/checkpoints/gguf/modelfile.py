"""Ollama's `Modelfile`, which has it ask and answer as the run's evaluations did."""

import logging

from cloud_agents.checkpoints.gguf.family import Family
from cloud_agents.checkpoints.gguf.go_template import go_template, quoted
from cloud_agents.checkpoints.gguf.layout import Layout, ToolLayout
from cloud_agents.data import Encoder
from cloud_agents.data.conversation import Conversation
from cloud_agents.data.template import QUESTION

log = logging.getLogger(__name__)

CONTEXT = 4096
# These are Ollama's names for Gemma 4's own templates, by how they ask for an answer.
GEMMA_4 = {
    "<|turn>model\n": "gemma4-small",
    "<|turn>model\n<|channel>thought\n<channel|>": "gemma4-large",
}


def modelfile(encoder: Encoder, family: Family, start: str) -> str:
    """Return its text. `start` is the token that Ollama itself puts before every prompt."""
    lines = [
        "FROM ./model.gguf",
        *(_gemma_4(encoder) if family.name == "gemma4" else _template(encoder, start)),
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        f"PARAMETER num_ctx {min(CONTEXT, family.context)}",
        "# Written by cloud-agents.",
    ]
    return "\n".join(lines) + "\n"


def _template(encoder: Encoder, start: str) -> list[str]:
    """Tools are left out unless Ollama can also read the model's calls."""
    if not encoder.has_template:
        system = "{{ " + quoted(f"{encoder.system}\n\n") + " }}" if encoder.system else ""
        return ['TEMPLATE """' + system + '{{ .Prompt }}"""']
    layout = ToolLayout.if_regular(encoder, start)
    parser = []
    if layout and layout.joins["user>name"].endswith("<tool_call>\n<function="):
        thinks = layout.joins["user>end"].endswith("<think>\n")
        parser = [f"PARSER {'qwen3.5' if thinks else 'qwen3-coder'}"]
    is_read = layout and (layout.has_json_arguments or parser)
    template = go_template(layout if layout and is_read else Layout(encoder, start))
    return [f'TEMPLATE """{template}"""', *parser]


def _gemma_4(encoder: Encoder) -> list[str]:
    """Ollama ignores a template for Gemma 4. It writes the prompt itself, by default to think."""
    request = encoder.request(Conversation([QUESTION])) if encoder.has_template else ""
    renderer = next((name for end, name in GEMMA_4.items() if request.endswith(end)), None)
    system = encoder.system or ""
    if renderer is None:
        log.warning(
            "Ollama asks every Gemma 4 with Gemma 4's own chat template, which this run did not "
            "use. Serve this model with llama-server."
        )
        return []
    if '"""' in system:
        log.warning(
            'A Modelfile cannot hold this system_prompt, because of its """. '
            "In Ollama, send it as a system turn with each request."
        )
        system = ""
    lines = [f"RENDERER {renderer}", "PARSER gemma4-no-thinking"]
    return [*lines, f'SYSTEM """{system}"""'] if system else lines
