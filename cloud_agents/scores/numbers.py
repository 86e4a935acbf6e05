"""The numbers in a text, in any of their usual spellings, as values.

Nothing is evaluated but a fraction, a power, a root and a multiple of pi, so that an answer which
repeats its question's sum is not paid. Every pattern takes time in proportion to the text.
math-verify is not used: it takes 1e-7 for 2e-7, and only a timer ends some of its comparisons.
"""

import math
import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

MOST_DIGITS, CONTEXT = 1000, 16
FLOAT_DIGITS = 15  # A decimal of so many was printed from a float, and is as inexact.
TOLERANCE = 1e-14
SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "億": 8, "亿": 8}
LETTERS = {"k": 3, "m": 6, "b": 9, "bn": 9}  # All but k are scales only in an amount of money.

_SUPERSCRIPTS = re.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_SIGNS = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FIGURE DASH}\N{HYPHEN}", "-"),
        **dict.fromkeys("\N{FRACTION SLASH}\N{DIVISION SLASH}", "/"),
        **dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", "*"),
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{ARABIC DECIMAL SEPARATOR}": ".",
        "\N{ARABIC THOUSANDS SEPARATOR}": ",",
    }
)
_CURRENCY = "[$¢-¥\u20a0-\u20c0]"
# In turn, these leave of LaTeX only 1/2, 2^3, √2 and π.
_LATEX = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"\{([,.])\}|(,)\\!", r"\1\2"),
        (r"\\[,;: ]|\\q?quad\b", " "),
        (r"\^\{?\\circ\}?|\\degree\b", "°"),
        (r"\\([%$])", r"\1"),
        (r"\\(?:pounds|euro|yen)(?![a-z]) ?", "$"),
        (r"\\mu(?![a-z]) ?", "μ"),
        (r"\\(?:left|right|displaystyle|bf|[lL]arge)(?![a-z])|\\[!()\[\]]|(?<!\w)_++", ""),
        (r"\\(?:text)?color\{\w{1,20}\}(?:\{([^{}]{0,200})\})?", r"\1"),
        (r"\\(?:text|math|mbox|operator|underline|bold)[a-z]{0,6} ?\{([^{}]{0,200})\}", r"\1"),
        (r"\\(?:times|cdot)(?![a-z])", "*"),
        (r"\\pi(?![a-z])", "π"),
        (r"\\pm(?![a-z])", "±"),
        (r"\\(?:approx|therefore|implies|[rR]ightarrow)(?![a-z])|≈", "="),
        (r"(?<=\d) and (?=\d++/\d)", " "),
        (r"\\sqrt ?(?:\{([\d.]{1,99})\}|(\d))|sqrt\(([\d.]{1,99})\)", r"√\1\2\3"),
        (r"(?<=\d) ?\*? ?(?=[√π])", ""),
        (r"(?<=\d)\*\*(?=-?\d)", "^"),
        (r"\^(?:\{ ?([-+]?\d{1,99}) ?\}|\(([-+]?\d{1,99})\))", r"^\1\2"),
        (r"\\[dtc]?frac ?(\d|\{[^{}]{1,99}\}) ?(\d|\{[^{}]{1,99}\})", r"\\frac{\1}{\2}"),
        (r"\\frac\{\{? ?(-?)([\d.,√π ^]{1,99})\}?\}\{\{?([-\d.,√π ^]{1,99})\}?\}", r"⟦\1\2/\3⟧"),
        (r"(?<=\d) ?⟦", " "),
        (r"-⟦-|⟦", ""),
        (r"⟧", " "),
        (r"(?<![A-Za-z])(?i:minus|negative) |负|負", "-"),
    ]
]
# These are 1,234.5 and 1 234,5; then 1.234,5; then 2,5, unless it is part of a list.
_GROUPED = r"""
    [1-9]\d{0,2} (?: (?:,\d{3}){1,333}+ | (?:,\d\d){1,9},\d{3} ) (?!\d|,\d) (?:\.\d++)?
  | [1-9]\d{0,2} (?:[ '_]\d{3}(?![\d/]))++ (?:[.,]\d++)?
"""
_DOTTED = r"[1-9]\d{0,2} (?: (?:\.\d{3}){1,333}+,\d++ | (?:\.\d{3}){2,333}+(?!\d) )"
_COMMA = r"(?<!\d,) \d++,\d++ (?![,.]\d)"
_LITERAL = rf"(?: {_GROUPED} | {_DOTTED} | {_COMMA} | \d++(?:\.\d++)? | (?<![\w.)])\.\d++ )"
_POWER = rf"{_LITERAL} (?: [eE][-+]?\d++ | [ ]?[x*][ ]?10\^[-+]?\d++ | \^[-+]?\d++ )?"
_CONSTANT = r"(?: π | √\d++(?:\.\d++)? )"
_TERM = rf"(?: {_POWER} {_CONSTANT}? | {_CONSTANT} )"
_NUMBER = re.compile(
    rf"""
    (?P<sign> (?<![0-9A-Za-z)%-]) - )?
    (?: (?P<currency> {_CURRENCY} | (?<![A-Za-z])(?:[A-Z]{{3}}|Rs\.?|[A-Z]{{1,2}}\$) )
        [ ]? (?P<inner>-)? )?
    (?: (?P<whole>\d++) [ ] (?=\d++/\d) )?
    (?P<above> {_TERM} ) (?: [ ]?/[ ]? (?P<below> -?{_TERM} ) (?: [ *]+ (?P<times>{_CONSTANT}) )? )?
    (?P<rest> (?: [/.:]\d++ | (?:-\d++){{2,}}+ )*+ )
    (?: [ ]?(?P<percent>%|per[ ]?cent\b) | [ ]?(?P<scale>(?i:{"|".join(SCALES)}))
      | (?P<letter> (?(currency) (?:[kKMB]|bn) | k ) ) \b )?
    """,
    re.VERBOSE,
)
_PARTS = re.compile(
    rf"""(?: (?P<grouped>{_GROUPED}) | (?P<dotted>{_DOTTED}) | (?P<plain>[\d.,]+) )?
    (?: (?:[eE]|[ ]?[x*][ ]?10\^) (?P<tens>[-+]?\d+) | \^(?P<power>[-+]?\d+) )?
    (?P<constant>.*)""",
    re.VERBOSE,
)
# A digit that belongs to a unit or a name, as in cm^2 and CO2, is no number of its own.
_IN_A_NAME = re.compile(r"(?<![\\A-Za-z])[A-Za-z]+(?:[_^][-+]?)?\Z")
# A number inside an expression that we do not evaluate is not that expression's value.
_IN_AN_EXPRESSION = re.compile(
    r"(?:[{^_/±√]|\d[万億亿千百]|\\[a-z]+|\b(?:log|ln|sin|cos|tan)) ?\(?\Z"
)
_BEFORE_AN_OPERAND = re.compile(r"\^|\.?\\(?:overline|bar|dot|sqrt|[dtc]?frac)|[xyzi](?![A-Za-z ])")


@dataclass(frozen=True, eq=False)
class Value:
    """A value is exact unless it is a float. A percentage equals 50 as well as 0.5."""

    amount: Fraction | float
    is_percentage: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Value):
            return False
        if self.is_percentage < other.is_percentage:
            return other == self
        is_share = self.is_percentage > other.is_percentage
        amounts = [self.amount, self.amount / 100] if is_share else [self.amount]
        return any(_is_same(each, other.amount) for each in amounts)

    def __neg__(self) -> "Value":
        return Value(-self.amount, self.is_percentage)


class Number(NamedTuple):
    """This is a number in its text."""

    match: re.Match[str]

    @property
    def before(self) -> str:
        return self.match.string[max(0, self.match.start() - CONTEXT) : self.match.start()]

    @property
    def value(self) -> Value | None:
        """Return its value. A date, a time or an operand has none."""
        found = self.match
        is_followed = found["rest"] or _BEFORE_AN_OPERAND.match(found.string, found.end())
        if is_followed or _IN_AN_EXPRESSION.search(self.before) or len(found[0]) > MOST_DIGITS:
            return None
        zeros = (SCALES | LETTERS).get((found["scale"] or found["letter"] or "").lower(), 0)
        try:
            amount = _term(found["above"]) / _term(found["below"] or "1") + int(found["whole"] or 0)
            value = Value(amount * _term(found["times"] or "1") * 10**zeros, bool(found["percent"]))
        except (ArithmeticError, ValueError):
            return None
        return -value if found["sign"] or found["inner"] else value


def plain(text: str) -> str:
    """Spell digits, signs and LaTeX in the one way that `numbers_in` reads."""
    text = _VULGAR.sub(r" \g<0>", _SUPERSCRIPTS.sub(r"^\g<0>", text))
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _LATEX:
        text = pattern.sub(replacement, text)
    return re.sub(r"(?<=-) (?=\d+/)|(?<= ) +", "", text)


def numbers_in(text: str) -> list[Number]:
    """Return the numbers of a text that `plain` has given."""
    numbers = map(Number, _NUMBER.finditer(text))
    return [
        n for n in numbers if not (n.match[0][0] in "-0123456789" and _IN_A_NAME.search(n.before))
    ]


def _term(text: str) -> Fraction | float:
    if text.startswith("-"):
        return -_term(text[1:])
    parts = _PARTS.fullmatch(text)
    assert parts
    if parts["grouped"]:
        has_comma_groups = not re.search("[ '_]", parts["grouped"])
        digits = re.sub("," if has_comma_groups else "[ '_]", "", parts["grouped"])
    else:
        digits = (parts["dotted"] or "").replace(".", "") or parts["plain"] or "1"
    amount: Fraction | float = Fraction(digits := digits.replace(",", "."))
    if "." in digits and len(digits.replace(".", "").strip("0")) >= FLOAT_DIGITS:
        amount = float(amount)
    tens, power = int(parts["tens"] or 0), int(parts["power"] or 1)
    if max(abs(tens), abs(power) * len(digits)) > 2 * MOST_DIGITS:
        raise OverflowError
    amount = amount**power * Fraction(10) ** tens
    if constant := parts["constant"]:
        amount *= math.pi if constant == "π" else math.sqrt(float(constant[1:]))
    return amount


def _is_same(one: Fraction | float, other: Fraction | float) -> bool:
    if isinstance(one, Fraction) and isinstance(other, Fraction):
        return one == other
    if math.inf in (abs(one), abs(other)):
        return False
    one, other = Fraction(one), Fraction(other)
    return abs(one - other) <= Fraction(TOLERANCE) * abs(other)
