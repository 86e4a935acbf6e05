"""Where the prompt ends in two whole texts, whose answers may begin with the same words."""

import re

from cloud_agents.system.text import shared_start

_LABEL = r"(?:^|(?<=[\n.?!\u3002\uff1f\uff01])|(?<=[.?!] ))(?:#+ )?(?:%s) ?[:\uff1a]\n*"
# These mark where an answer begins. An answer may itself have one of the second kind.
_MARKS = [
    re.compile(
        _LABEL % "Assistant|ASSISTANT|AI|Bot|GPT|助手"
        + r"|\[/INST\]|\b(?:assistant|model)(?:<\|\w+\|>)?\n+"
    ),
    re.compile(_LABEL % "Response|Answer|Output|A|答|回答|答案"),
]
# Without one, the prompt is most likely the first question, else lines, else words, else letters.
_GUESSES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (r".*?(?:\?(?=\s)|\uff1f)\n*", r".*\n", r".*(?= )", r".*[^\x00-\u2e7f]")
]


def shared_prompt(one: str, other: str) -> tuple[str, bool]:
    """Return the prompt, and whether the texts mark its end. A space goes with the answer."""
    shared = one[: min(shared_start(one, other), len(one) - 1, len(other) - 1)]
    for mark in _MARKS:
        if ends := [found.end() for found in mark.finditer(shared)]:
            return shared[: ends[-1]], True
    guesses = (guess.match(shared) for guess in _GUESSES)
    return next((found[0] for found in guesses if found), ""), False
