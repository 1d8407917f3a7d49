"""JSON values as the user wrote them: a number keeps its digits, and nothing becomes a Python repr."""

import ast
import json
import warnings
from typing import Any, Self

from mixtune_data.rows.record import MAX_NESTING, SkippedRowError


class _Number(float):
    """A float that remembers its spelling: 1.10 stays 1.10."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs) and (repeated := [key for key, value in pairs if mapping[key] != value]):
        raise SkippedRowError("repeated_key", f"The key {repeated[0]!r} appears twice with different values.")
    return mapping


# NaN is how pandas writes a missing value.
_DECODER = json.JSONDecoder(
    parse_float=_Number,
    parse_constant=lambda name: None if name == "NaN" else _Number(name),
    object_pairs_hook=_without_repeats,
    strict=False,
)


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
        too_deep = text.count("[") + text.count("{") > MAX_NESTING and _nests_too_deep(value)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise SkippedRowError("invalid_json", f"The row is not valid JSON: {_explained(error, text)}.") from None
    if too_deep:
        raise SkippedRowError("too_deep", f"The row nests lists and objects more than {MAX_NESTING} deep.")
    return value


def _explained(error: ValueError, text: str) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits"
    found = text[error.pos : error.pos + 20].strip()
    return f"{error.msg.removesuffix(' at').lower()} at " + (
        f"character {error.pos + 1} ({found!r})" if found else "its end"
    )


def _nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return False
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def structured(value: Any) -> Any:
    """A list or object, also when a table's cell holds it as JSON text or as Python prints it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return parse_json(value)
    except SkippedRowError as error:
        if error.reason != "invalid_json" or (printed := _python_as_json(value)) is None:
            raise
    return parse_json(printed)


def _python_as_json(text: str) -> str | None:
    # NumPy, and so pandas, prints a line break and no comma between two items.
    text = text.strip().replace("}\n {", "}, {")
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(text))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else _as_json(value)


def _as_json(value: Any) -> str:
    if isinstance(value, _Number):
        return value.spelling
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, bytes):
        raise SkippedRowError("not_text", "A column holds binary data. Only text can be trained.")
    return json.dumps(value, ensure_ascii=False)


def is_blank(value: Any) -> bool:
    """Nothing, as an empty cell, a null or an empty list says it. 0 and false are something."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == []
