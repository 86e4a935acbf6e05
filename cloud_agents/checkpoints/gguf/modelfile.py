"""Ollama's `Modelfile`. Its templates are Go's, so the model's own is found out by trying it."""

import re
from collections.abc import Sequence

from cloud_agents.data import Encoder
from cloud_agents.data.conversation import ASSISTANT, SYSTEM, USER, Conversation, Turn

MARK = "zq0text0qz"


def modelfile(encoder: Encoder, start: str, context: int) -> str:
    """Return its text. `start` is the token that Ollama itself puts before every prompt."""
    system = _literal(f"{encoder.system}\n\n") if encoder.system else ""
    template = _template(encoder, start) if encoder.has_template else system + "{{ .Prompt }}"
    return (
        f'FROM ./model.gguf\nTEMPLATE """{template}"""\nPARAMETER repeat_penalty 1\n'
        f"PARAMETER num_ctx {context}\n# Written by cloud-agents.\n"
    )


def _template(encoder: Encoder, start: str) -> str:
    def between(roles: Sequence[str]) -> list[str]:
        """Return what the template writes around these turns' texts."""
        text = encoder.request(Conversation([Turn(role, MARK) for role in roles]))
        return [_literal(piece) for piece in text.removeprefix(start).split(MARK)]

    prefix, to_answer, to_user, request = between([USER, ASSISTANT, USER])
    with_system = "{{ .System }}".join(between([SYSTEM, USER])[:-1])
    is_last = "eq (len (slice $.Messages $i)) 1"
    return (
        f"{{{{ if .System }}}}{with_system}{{{{ else }}}}{prefix}{{{{ end }}}}"
        "{{ range $i, $turn := .Messages }}"
        '{{ if eq $turn.Role "user" }}{{ $turn.Content }}'
        f"{{{{ if {is_last} }}}}{request}{{{{ else }}}}{to_answer}{{{{ end }}}}"
        '{{ else if eq $turn.Role "assistant" }}{{ $turn.Content }}'
        f"{{{{ if not ({is_last}) }}}}{to_user}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"
    )


def _literal(text: str) -> str:
    """Quote the text, so that nothing in it can end the template or be one of its actions."""
    escaped = re.sub(r'["\\\x00-\x1f\x7f]', lambda found: f"\\x{ord(found[0]):02x}", text)
    return f'{{{{ "{escaped}" }}}}'
