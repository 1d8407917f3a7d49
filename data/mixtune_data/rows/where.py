"""A source's `where`, evaluated by simpleeval. A table's cells are all text, so they count as what they spell."""

import ast
import functools
import operator
import re
import threading
from collections.abc import Callable
from typing import Any

from dateutil import parser as date_parser
from simpleeval import InvalidExpression, SimpleEval

from mixtune.spec.conditions import CONSTANTS, column_path, columns_in, parse_condition
from mixtune_data.rows.columns import find_column, path_steps, plain_name
from mixtune_data.rows.fields import value_at
from mixtune_data.rows.flags import truth
from mixtune_data.rows.json_values import as_text, is_blank, structured
from mixtune_data.rows.record import Row, SkippedRowError

_NUMBER = re.compile(r"[-+]?(\d{1,300}(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d)?")
_OTHER_DATE = re.compile(  # 2026/1/31, 31.01.2026, 31 Jan 2026 or Jan 31, 2026, with or without a time
    r"(?:(?P<year>\d{4})[-/.]\d\d?[-/.]\d\d?|(?:\d\d?[-/. ]+(?:\d\d?|[a-z]{3,9})|[a-z]{3,9}\.? \d\d?)[-/., ]+\d{4})"
    r"(?P<time>,? \d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?)?",
    re.IGNORECASE,
)
_NOTHING = {"", "-", "n/a", "na", "nan", "null", "none"}


class _Mismatch(Exception):
    pass


def require_match(where: str, row: Row, tested: set[str]) -> None:
    """Raises `SkippedRowError` unless the row is kept. The columns that it has are added to `tested`."""
    values = {}
    for path in named_columns(where):
        first, *steps = [path] if find_column(path, row) else path_steps(path)
        if (column := find_column(first, row)) is not None:
            values[path] = value_at(row[column], steps, path)
            if not steps or values[path] is not None:
                tested.add(path)
    try:
        _evaluator.values = values
        holds = _is_true(_evaluator.eval(where, parse_condition(where)))
    except (_Mismatch, InvalidExpression, ArithmeticError) as error:
        raise SkippedRowError("where_failed", f"where cannot judge the row: {error}.") from None
    if not holds:
        raise SkippedRowError("where", "The row does not meet where.")


@functools.lru_cache(maxsize=256)
def named_columns(where: str) -> list[str]:
    return columns_in(parse_condition(where))


def decides_on(where: str | None, column: str) -> bool:
    """Then the user has said what the column means."""
    return where is not None and plain_name(column) in map(plain_name, named_columns(where))


def _is_nothing(value: Any) -> bool:
    return is_blank(value) or value != value


def _is_true(value: Any) -> bool:
    return not _is_nothing(value) and (known if (known := truth(value)) is not None else bool(value))


def _number(value: Any) -> float | None:
    """None for a missing value."""
    if _is_nothing(value) or (text := as_text(value).strip()).lower() in _NOTHING:
        return None
    if not _NUMBER.fullmatch(text):
        raise _Mismatch(f"{text[:40]!r} is no number. Write numbers like 4 or 4.5")
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _spells_number(value: Any) -> bool:
    return not isinstance(value, bool) and bool(_NUMBER.fullmatch(as_text(value).strip()))


def _dated(value: Any) -> str:
    """The value's text, or ISO's spelling if it is a date."""
    return _in_iso(as_text(value).strip())


@functools.lru_cache(maxsize=256)  # A condition's own dates come with every row.
def _in_iso(text: str) -> str:
    if not (match := _OTHER_DATE.fullmatch(text)):
        return re.sub(r"^(\d{4}-\d\d-\d\d)T", r"\1 ", text)
    try:
        date, *others = {date_parser.parse(text, dayfirst=first) for first in {False, not match["year"]}}
    except ValueError:
        return text
    if others:
        raise _Mismatch(f"{text!r} may begin with the day or the month. Write dates like 2026-01-31")
    return str(date if match["time"] else date.date())


def _equal(one: Any, other: Any) -> bool:
    if _is_nothing(one) or _is_nothing(other):
        return _is_nothing(one) and _is_nothing(other)
    if isinstance(one, bool) or isinstance(other, bool):
        return truth(one) == truth(other)
    if not (isinstance(one, str) and isinstance(other, str)) and _spells_number(one) and _spells_number(other):
        return _number(one) == _number(other)
    texts = {as_text(value).strip().casefold() for value in (one, other)}
    return len(texts) == 1 or (any(map(_ISO_DATE.match, texts)) and _dated(one) == _dated(other))


def _ordered(compare: Callable[[Any, Any], bool], one: Any, other: Any) -> bool:
    """A missing value is neither less nor more than any."""
    if _is_nothing(one) or _is_nothing(other):
        return False
    texts = [_dated(one), _dated(other)]
    dates = [_ISO_DATE.match(text) for text in texts]
    if any(dates) and not all(dates):
        raise _Mismatch(f"{texts[bool(dates[0])][:40]!r} is no date of the form 2026-01-31")
    if any(map(_spells_number, (one, other))) or not (isinstance(one, str) and isinstance(other, str)):
        one, other = _number(one), _number(other)
        return one is not None and other is not None and compare(one, other)
    if any(date and date[0] == text for date, text in zip(dates, texts, strict=True)):  # A day includes its hours.
        texts = [text[: min(map(len, texts))] for text in texts]
    return compare(*texts)


def _within(part: Any, whole: Any) -> bool:
    if isinstance(whole, str) and whole.startswith(('["', "['")):
        whole = structured(whole)
    if isinstance(whole, list | dict):
        return any(_equal(part, item) for item in whole)
    return not _is_nothing(part) and as_text(part).casefold() in as_text(whole).casefold()


def _computed(compute: Callable[..., float], *values: Any) -> float | None:
    numbers = [*map(_number, values)]
    return None if None in numbers else compute(*numbers)


_OPERATORS: dict[type, Callable[..., Any]] = {
    **dict.fromkeys((ast.Eq, ast.Is), _equal),
    **dict.fromkeys((ast.NotEq, ast.IsNot), lambda one, other: not _equal(one, other)),
    ast.Lt: functools.partial(_ordered, operator.lt),
    ast.LtE: functools.partial(_ordered, operator.le),
    ast.Gt: functools.partial(_ordered, operator.gt),
    ast.GtE: functools.partial(_ordered, operator.ge),
    ast.In: _within,
    ast.NotIn: lambda part, whole: not _within(part, whole),
    ast.Not: lambda value: not _is_true(value),
    ast.USub: functools.partial(_computed, operator.neg),
    ast.Add: functools.partial(_computed, operator.add),
    ast.Sub: functools.partial(_computed, operator.sub),
    ast.Mult: functools.partial(_computed, operator.mul),
    ast.Div: functools.partial(_computed, operator.truediv),
}
_FUNCTIONS = {
    "len": lambda value: len(value if isinstance(value, list | dict) else as_text(value)),
    "lower": lambda value: as_text(value).lower(),
}


class _Evaluator(threading.local, SimpleEval):  # type: ignore[misc]
    """Names, dots and brackets lead into the row's values, and never to an object's attributes."""

    def __init__(self) -> None:
        SimpleEval.__init__(self, _OPERATORS, _FUNCTIONS)
        self.values: Row = {}
        self.nodes |= dict.fromkeys((ast.Name, ast.Attribute, ast.Subscript, ast.Call), self._value)
        self.nodes |= dict.fromkeys((ast.List, ast.Tuple), lambda node: [*map(self._eval, node.elts)])
        self.nodes[ast.BoolOp] = self._joined

    def _value(self, node: ast.expr) -> Any:
        if (path := column_path(node)) is not None:
            return self.values.get(path)
        return CONSTANTS[node.id.lower()] if isinstance(node, ast.Name) else self._eval_call(node)

    def _joined(self, node: ast.BoolOp) -> bool:
        return (all if isinstance(node.op, ast.And) else any)(_is_true(self._eval(part)) for part in node.values)


_evaluator = _Evaluator()
