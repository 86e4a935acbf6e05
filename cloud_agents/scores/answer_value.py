"""Which of a text's numbers is its answer: the boxed one, that after ####, or else the last."""

import re

from cloud_agents.scores.numbers import Value, numbers_in, plain

LONGEST_BOX, LONGEST_RESULT = 2000, 200

_BOX = re.compile(r"\\(?:boxed|fbox) ?(?:\{(?! ?\})|(?=[-\d]))")
_MARKED = re.compile(r"(?<!#)####(?!#)\s*+([^\n#]*+)")
# Markdown has headings that begin so too. An answer has no title before its number, or after "2."
_ANSWER = re.compile(
    r"(?i)\W*+(?:(?:the |final )*answer(?: is)?\W*+|[a-z] ?= ?\W*+|(?-i:[A-Z]{3}|Rs)\W*+)?"
    r"(?!\d++[.):]\W++\w)[\d√π]"
)
_SEVERAL = re.compile(r"=.*(?:\b(?:or|and)\b|;|,(?!\d)).*=|[<>≤≥≠]")
# These stand before and after a number that is part of an expression. A few letters are units.
_BEFORE = re.compile(r"\\[a-z]|[{}+!]|(?<![^\W\d_])[a-z] ?[-*]? ?\Z")
_AFTER = re.compile(
    r"\\[a-z]|[{}+!]|\A ?[-*/]? ?(?![mshglLJNVWKFCAμ]|a \w\w)[A-Za-z\u03b1-\u03c9](?![^\W\d_]|\.\w)"
)
# Accounts put a negative amount in brackets, or its sign last.
_OWED = re.compile(r"\(([^()\s-]++(?: [^()\s]++)?)\)|([^\s-]*\d)-")
# These are what a spreadsheet makes of an error, and of a fraction that it takes for a date.
_NO_NUMBER = re.compile(
    r"(?i)#[\w/]+[!?]?|Err:\d+|\d\d?[-. ]+[a-z]{3}-\d+|\d\d?-[a-z]{3}|[a-z]{3}-\d+"
)
_DECIMAL = re.compile(r"\W*+[\d.,' ]*?\d([.,])\d++\W*+")
_AMBIGUOUS = re.compile(r"\W*+[1-9]\d{0,2}[.,]\d{3}\W*+")


def answer_value(text: str) -> Value | None:
    if boxes := list(_BOX.finditer(text)):
        return _boxed(text[boxes[-1].end() - 1 :][:LONGEST_BOX])
    text = plain(text)
    for line in reversed(_MARKED.findall(text)):
        if _ANSWER.match(line) and (numbers := numbers_in(line.rpartition("=")[2])):
            return numbers[0].value
    numbers = numbers_in(text)
    if len(numbers) == 1 and (owed := _OWED.fullmatch(text)):
        value = answer_value(owed[1] or owed[2])
        return value and -value
    return numbers[-1].value if numbers else None


def reference_value(text: str) -> Value | None:
    """Read it as an answer, unless it is a list, a range or a sum, whose last number is no more."""
    is_marked, spelt = _BOX.search(text) or "####" in text, plain(text)
    if not is_marked and not re.search(r"[^\W\d_]{3}|[^\x00-\u2e7f]", spelt.rpartition("=")[2]):
        return answer_value(text) if _only_number(spelt) else None
    return None if _NO_NUMBER.fullmatch(text) else answer_value(text)


def decimal_mark(reference: str) -> str | None:
    """Return the point or the comma of a reference that is just a decimal number."""
    found = _DECIMAL.fullmatch(reference[:LONGEST_BOX])
    is_clear = found and not is_ambiguous(reference) and reference.count(found[1]) == 1
    return found[1] if found and is_clear else None


def is_ambiguous(reference: str) -> bool:
    """Say whether it is such as 1.234, which has another value where decimals have a comma."""
    return bool(_AMBIGUOUS.fullmatch(reference))


def _boxed(text: str) -> Value | None:
    """Read the box that the text begins with. It must be closed, and hold just one number."""
    if not text.startswith("{"):
        return next((number.value for number in numbers_in(plain(text))), None)
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return _only_number(plain(text[1 : brace.start()]))
    return None


def _only_number(text: str) -> Value | None:
    """Return the value that a short text comes to, if that is just one number."""
    result = re.sub("^- ", "-", text.rpartition("=")[2].strip())
    if len(numbers := numbers_in(result)) != 1 or _SEVERAL.search(text[-LONGEST_RESULT:]):
        return None
    start, end = numbers[0].match.span()
    is_operand = _BEFORE.search(result[:start].rstrip("+")) or _AFTER.search(result[end:])
    return None if is_operand else numbers[0].value
