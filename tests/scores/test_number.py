"""`number` pays for the value that an answer gives, however it is spelt, and for no other."""

from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cloud_agents.scores import number

FULL_WIDTH = str.maketrans({chr(code): chr(code + 0xFEE0) for code in b"0123456789.,-"})
ARABIC = str.maketrans({str(digit): chr(0x660 + digit) for digit in range(10)})
MINUS, TIMES = "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}"


def paid(answer, reference):
    return number([answer], [reference])[0]


RIGHT = [
    (r"\boxed{4{,}250}", "4250"),
    ("0.25", "1/4"),
    ("-$20", "-20"),
    ("0.00001", "1e-05"),
    ("#### 42\nThat took 3 steps.", "#### 42"),
    (r"\boxed{36} cm^2", "36"),
    ("It is 64 pens, in all.", "64"),
    ("$1,000.", "1000"),
    ("2.5", "2,5"),
    ("-20.25", "(20,25)"),
    ("12000", "12 000"),
    ("-20", "20-"),
    ("-1200", "($1,200)"),
    ("3 + 4, so $1,250.50.", "48 / 2\n#### 1250.5"),
    ("pages 3-7", "7"),
    ("1,2,3", "3"),
    ("about .5", "0.5"),
    ("- first 5\n- 20", "20"),
    ("It is minus 20 degrees", "-20"),
    ("The area is 36 cm².", "36"),
    ("9.8 m s^-2", "9.8"),
    (r"$9.8\,\mathrm{m/s^{2}}$", "9.8"),
    ("It gives 44 g of CO2", "44"),
    ("So 6 * 7 = **42**!", "42"),
    ("答案是-5。", "-5"),
    ("3万", "30000"),
    ("USD20", "20"),
    ("Rs.1,00,000", "100000"),
    ("1.234.567,5 €", "1234567.5"),
    ("$1.5 million", "1,500,000"),
    ("5k", "5000"),
    ("5km", "5"),
    ("50%", "50"),
    (r"\boxed{50\%}", "0.5"),
    ("0.5", "50 %"),
    ("1½", "1.5"),
    ("-½", "-0.5"),
    ("-1 1/2", "-3/2"),
    (r"\boxed{1\frac{1}{2}}", "1.5"),
    (r"$-\dfrac12$", r"\frac{-1}{2}"),
    (r"\boxed{-\frac{-1}{2}}", "0.5"),
    (r"\boxed{\frac{\sqrt{3}}{2}}", r"\frac{1}{2} \sqrt{3}"),
    (r"\boxed{\frac{1}{2}\pi}", "π/2"),
    (r"\boxed{2\sqrt2}", r"\sqrt{8}"),
    (r"\boxed{2^{10}}", "1024"),
    (f"6.02 {TIMES} 10²³", "6.02E+23"),
    (r"\boxed{x = 90^\circ}", "90"),
    (r"\boxed{\text{18 dollars}} after 3 days", "18"),
    (r"\boxed{3}, no: \boxed{4}. I put it in \boxed{}.", "4"),
    (r"\boxed 5, in 2 steps", "5"),
    ("#### 3\n\\boxed{4}", "4"),
    ("#### Step 1: add\n5\n#### 2. Double it\nIt is 10.", "10"),
    ("#### Answer: 6 * 7 = 42\nIn 2 steps.", "42"),
    ("####\n42\nIn 2 steps.", "42"),
    ("<think>15?</think>12", "<think>11?</think>12"),
    ("1/3", "0.333333333333333"),
    ("0.3", 0.1 + 0.2),
    ("x = 5", "x = 5"),
    ("#### Day 1\n9\n#### Day 2\nIn all 18 miles.", "18"),
    ("#### 第2步\n18", "18"),
    ("#### **The final answer is $18**\nIn 2 steps.", "18"),
    ("#### x = -18\nIn 2 steps.", "-18"),
    (r"\boxed{18 \text{ dollars a day}}", "18"),
    (r"\boxed{18 \text{ años}}", "18 a day"),
    (r"\boxed{\pounds 18}", "18"),
    (r"\boxed{\color{red}{18}}", r"\underline{18}"),
    (r"9 \times 2 \implies 18", "18"),
    ("The answer is __18__", "18"),
    (r"\boxed{5\,\mu\text{m}}", "5 m"),
    (r"\boxed{- 5 \text{ km/h}}", "-5"),
    ("$1.5M", "$1,500K"),
    ("300K", "300"),
    ("1 and 1/2 cups", "1.5"),
]
WRONG = [
    ("3/4", "1/4"),
    (r"\boxed{\frac{3}{8}}", r"\frac{5}{8}"),
    ("-$20", "20"),
    ("<think>perhaps 12, or 15", "15"),
    ("[THINK]perhaps 15", "15"),
    ("<think>15</think>", "15"),
    ("<think>1</think>15<think>or 15", "15"),
    ("4", "#### -4"),
    ("none", "0"),
    ("0.33", "1/3"),
    ("0.0000002", "0.0000001"),
    ("1" + "0" * 40 + "1", "1" + "0" * 41),
    ("3 million", "3"),
    ("0.5%", "50%"),
    ("36 cm^2", "2"),
    ("at 3:30", "30"),
    ("on 2024-01-31", "31"),
    ("version 1.2.3", "3"),
    ("1/0", "0"),
    ("±5", "5"),
    (r"\boxed{3, 4}", "4"),
    (r"\boxed{3 \text{ or } 4}", "4"),
    (r"\boxed{6 \times 7}", "42"),
    (r"\boxed{2x}", "2"),
    (r"\boxed{x + 1}", "1"),
    (r"\boxed{5!}", "5"),
    (r"So it is 12: \boxed{12", "12"),
    (r"It is not 7. \boxed{\text{none}}", "7"),
    (r"\sqrt{2}", "2"),
    (r"\sqrt[3]{2}", "2"),
    (r"\frac{1+\sqrt{5}}{2}", "2"),
    (r"\frac{x}{2}", "2"),
    (r"\log 2", "2"),
    (r"0.\overline{3}", "0"),
    ("2^x", "2"),
    ("#### Total for 3 days\nThe answer is 21.", "3"),
    ("#### Case n = 1\nThe answer is 21.", "1"),
    (r"\boxed{x = 2 \text{ or } x = 3}", "3"),
    (r"\boxed{x=1,y=3}", "3"),
    (r"\boxed{3t}", "3"),
    (r"\boxed{3r^2}", "3"),
    (r"\boxed{5 - p}", "5"),
    (r"\boxed{p - 5}", "5"),
    (r"\boxed{x >= 5}", "5"),
    ("$5K", "5"),
    ("1万5000", "5000"),
]
UNREADABLE = [
    *(None, float("nan"), "", " ", "NaN", "four", "#DIV/0!", "#N/A", "Err:502", "1.25E+99999"),
    *("2024-01-04", "04-Jan", "Jan-04", "1/4/2024", "3:30", "3, 4", "3-7", "x + 1", "2x"),
    "x=2, x=4",
    r"\frac{1+\sqrt{5}}{2}",
]


@pytest.mark.parametrize(("answer", "reference"), RIGHT)
def test_the_same_value_is_paid(answer, reference):
    assert paid(answer, reference) == 1


@pytest.mark.parametrize(("answer", "reference"), WRONG)
def test_another_value_or_none_is_not(answer, reference):
    assert paid(answer, reference) == 0


@pytest.mark.parametrize("reference", UNREADABLE)
def test_a_reference_that_is_no_single_number_judges_nothing(reference):
    assert paid("4", reference) is None


def spellings(value):
    size, sign = abs(value), "-" if value < 0 else ""
    bare, grouped, (above, below) = f"{size:f}", f"{size:,f}", size.as_integer_ratio()
    mantissa, _, exponent = f"{size:e}".partition("e")
    groups = (" ", "\N{NARROW NO-BREAK SPACE}", "'", "{,}", r"\,")
    unsigned = [
        *(bare, grouped, f"{size:.8f}", f"${grouped}", rf"\${bare}", f"€ {bare}", f"{bare} EUR"),
        *(grouped.replace(",", each) for each in groups),
        f"{size:,.4f}".translate(str.maketrans(",.", ".,")),
        *(f"{size:e}", rf"{mantissa} \times 10^{{{int(exponent)}}}"),
        *(f"{above}/{below}", f"{3 * above} / {3 * below}", rf"\frac{{{above}}}{{{below}}}"),
        *(f"{bare} m^2", rf"{bare}\text{{ cm}}", f"{bare}kg", bare.translate(ARABIC)),
        f"{size * 100:f}%",
    ]
    other_signs = [f"{value:,f}".translate(FULL_WIDTH), f"{value:f}".replace("-", MINUS)]
    return [*(sign + each for each in unsigned), *other_signs]


VALUES = st.builds(Decimal.scaleb, st.integers(-(10**9), 10**9).map(Decimal), st.integers(-4, 0))
SENTENCES = [
    "%s",
    "First 3 and then 14, so it is %s.",
    "After 2 steps: $\\boxed{%s}$. That took 7 tries.",
    "We have 5 left.\n#### %s\nThat took 3 steps.",
    "<think>Is it 8?</think>\nThe answer is **%s**",
]


@given(VALUES, VALUES)
def test_every_spelling_of_a_value_equals_every_other_and_no_other_value(value, other):
    assume(other not in (value, value * 100))
    for spelt in spellings(value):
        assert paid(f"{value:f}", spelt) == 1, spelt
        for answer in (sentence % spelt for sentence in SENTENCES):
            assert number([answer] * 2, [f"{value:f}", f"{other:f}"]) == [1, 0], answer


@given(st.lists(st.sampled_from([*"0159.,-/^{}()e %#π√½²\n", r"\frac", r"\boxed{", "####"])))
def test_no_text_raises_and_a_readable_reference_pays_itself(pieces):
    assert paid("".join(pieces), "".join(pieces)) in (None, 1)


@pytest.mark.parametrize(
    "piece",
    [
        *("9", "1,", "11,", "111,", "1.111", "111 ", "9^", "-", "(", " ", "#### ", "1-", "-$", "²"),
        *(r"\boxed{", r"\frac{", r"\text{", "<think>", "1e999999999 ", "9^999999999 "),
    ],
)
def test_a_long_and_strange_text_comes_to_an_end(piece):
    """A pattern that took the square of the length would outlast the test's timeout."""
    text = piece * (300_000 // len(piece))
    assert paid(text, "7") == 0 and paid("7", text) in (None, 0)


def test_an_answer_is_never_run():
    code = "__import__('pathlib').Path('ran').touch() or 1"
    assert number([code, rf"\boxed{{{code}}}", "3"], ["2", "2", code]) == [0, 0, 0]
    assert not Path("ran").exists()
