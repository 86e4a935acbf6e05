"""Shows an example as text, so that a person can check what will be learned."""

from itertools import groupby

from transformers import PreTrainedTokenizerBase

from cloud_agents.data.example import Example
from cloud_agents.system.text import CONTROL, shared_start

OPEN, CLOSE = "[[", "]]"


def render_example(example: Example, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the example's text, with each run of counted tokens between [[ and ]]."""
    tokens = example.tokens.tolist()

    def decode(count: int) -> str:
        return str(tokenizer.decode(tokens[:count], clean_up_tokenization_spaces=False))

    # A run decoded alone can lose its first space, or begin in the middle of a character.
    text, parts, count, start = decode(len(tokens)), [], 0, 0
    for counted, run in groupby(example.counted):
        count += len(list(run))
        end = max(start, shared_start(decode(count), text))
        parts.append(OPEN + text[start:end] + CLOSE if counted else text[start:end])
        start = end
    return CONTROL.sub(lambda match: f"<0x{ord(match[0]):02X}>", "".join(parts))
