"""Ollama's `Modelfile`, which has it ask and answer as the run's evaluations did."""

import logging

from cloud_agents.checkpoints.gguf.family import Family
from cloud_agents.checkpoints.gguf.go_template import go_template, quoted
from cloud_agents.checkpoints.gguf.layout import Layout, ToolLayout
from cloud_agents.data import Encoder

log = logging.getLogger(__name__)

CONTEXT = 4096


class Modelfile:
    """`start` is the token that the tokenizer puts before every prompt, if any."""

    def __init__(self, encoder: Encoder, family: Family, start: str) -> None:
        self._encoder, self._family, self._start = encoder, family, start
        self.needs_start_added = bool(start)

    def text(self) -> str:
        template, more = self._template()
        lines = [
            "FROM ./model.gguf",
            f'TEMPLATE """{template}"""',
            *more,
            "PARAMETER temperature 0",
            "PARAMETER repeat_penalty 1",
            f"PARAMETER num_ctx {min(CONTEXT, self._family.context)}",
            "# Written by cloud-agents.",
        ]
        return "\n".join(lines) + "\n"

    def _template(self) -> tuple[str, list[str]]:
        encoder = self._encoder
        if not encoder.has_template:
            system = f"{{{{ {quoted(encoder.system + chr(10) * 2)} }}}}" if encoder.system else ""
            return system + "{{ .Prompt }}", []
        layout = ToolLayout.if_regular(encoder, self._start)
        if layout and layout.has_json_arguments:
            return go_template(layout), []
        if layout and layout.joins["user>name"].endswith("<tool_call>\n<function="):
            thinks = layout.joins["user>end"].endswith("<think>\n")
            return go_template(layout), [f"PARSER {'qwen3.5' if thinks else 'qwen3-coder'}"]
        return go_template(Layout(encoder, self._start)), []
