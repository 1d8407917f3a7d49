"""The final number of an answer, as in GSM8K."""

import re
from fractions import Fraction

from mixtune_trainers.metrics.text import without_reasoning

_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-−][$€£]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,100})(?:\.\d{1,100})?|(?<![\w.])\.\d{1,100})"
    r"(?:/(?P<divisor>[1-9]\d{0,99}))?"
)
# As in 3,5 and 1.234,50. Three digits behind a lone comma are thousands, and several commas make a list.
_DECIMAL_COMMA = re.compile(
    r"(?<![\d,.])(?:(?:\d{1,3}(?:\.\d{3}){1,20}|0),\d{1,100}|\d{1,100},(?:\d\d?|\d{4,100}))(?![,.]?\d)"
)
_MARK = re.compile(r"####(?=[ \t]*[-−$€£]*\.?\d)|\\boxed\{")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")


def final_number(answer: str) -> Fraction | None:
    """The one after the last `####` or `\\boxed{`, or else the last one."""
    text = _LATEX_FRACTION.sub(r"\1/\2", without_reasoning(answer)).replace("{,}", ",")
    text = _DECIMAL_COMMA.sub(lambda found: found[0].replace(".", "").replace(",", "."), text)
    *before, rest = _MARK.split(text)
    numbers = list(_NUMBER.finditer(rest))
    if not numbers:
        return None
    found = numbers[0 if before else -1]
    size = Fraction(found["digits"].replace(",", "")) / int(found["divisor"] or 1)
    return -size if found["minus"] else size


def has_right_number(reference: str, answer: str) -> bool:
    """Where the reference has no number, the answer must have none, and not be empty."""
    return final_number(answer) == final_number(reference) and bool(without_reasoning(answer))
