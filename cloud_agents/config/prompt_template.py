"""A text with `{column}` in it, from which each row's prompt is made."""

import re
from collections.abc import Callable

_COLUMN = r"""\{\s*([^\s{}"':][^{}"':\n]*?)\s*\}"""


class PromptTemplate:
    """`texts` lie around the `slots`. Braces that hold no name, such as those of JSON, are text.

    In a template that has `{{`, doubled braces stand for single ones, as they do in Python.
    """

    def __init__(self, text: str) -> None:
        self.texts, self.slots, end = [""], list[str](), 0
        for found in re.finditer(r"\{\{|\}\}|" + _COLUMN if "{{" in text else _COLUMN, text):
            self.texts[-1] += text[end : found.start()] + ("" if found[1] else found[0][0])
            if found[1]:
                self.slots.append(found[1])
                self.texts.append("")
            end = found.end()
        self.texts[-1] += text[end:]
        self.columns = list(dict.fromkeys(self.slots))

    def fill(self, cell: Callable[[str], str]) -> str:
        """Return the prompt. It is made in one pass, so the braces in a cell stay text."""
        cells = [*map(cell, self.slots), ""]
        return "".join(text + own for text, own in zip(self.texts, cells, strict=True))


def require_a_column(text: str) -> str:
    if not PromptTemplate(text).columns:
        raise ValueError("a text with a column's name in single braces, as in 'Answer: {question}'")
    return text
