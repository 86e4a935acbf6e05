"""Ollama's `Modelfile`, which has it ask and answer as the run's evaluations did."""

import json
import logging

from cloud_agents.checkpoints.gguf.family import Family
from cloud_agents.checkpoints.gguf.go_template import go_template, quoted
from cloud_agents.checkpoints.gguf.layout import Layout, ToolLayout, around_a_prompt
from cloud_agents.config.prompt_template import PromptTemplate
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
    template = encoder.config.prompt_template
    if template and (family.name == "gemma4" or len(PromptTemplate(template).slots) > 1):
        log.warning("Ollama cannot fill this prompt_template. Fill it yourself in each request.")
        lines.insert(1, f"# Fill this into each request: {json.dumps(template)}")
    return "\n".join(lines) + "\n"


def _template(encoder: Encoder, start: str) -> list[str]:
    """Tools are left out unless Ollama can also read the model's calls."""
    if not encoder.has_template:
        before, after = around_a_prompt(encoder)
        before = f"{encoder.system}\n\n{before}" if encoder.system else before
        parts = [before and quoted(before), ".Prompt", after and quoted(after)]
        return ['TEMPLATE """' + "".join(f"{{{{ {part} }}}}" for part in parts if part) + '"""']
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
