"""Whether an answer is JSON, and how many of its fields are right."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from mixtune_trainers.metrics.figure import Case, Figure, Mean
from mixtune_trainers.metrics.text import fenced_blocks, without_reasoning

Fields = dict[tuple[str | int, ...], object]


def score(cases: Sequence[Case]) -> dict[str, Figure]:
    pairs = [(_fields_in(case.reference), _fields_in(case.answer)) for case in cases]
    return {
        "json_fields": Mean(_share_right(wanted, given) for wanted, given in pairs),
        "json_valid": Mean(given is not None for _, given in pairs),
    }


def fields(value: Any) -> Fields:
    """Every innermost value by its path. 1 equals 1.0, but neither true nor "1"."""
    return dict(_leaves(value, ()))


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], object]]:
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, (isinstance(value, bool), value)


def _fields_in(answer: str) -> Fields | None:
    """Of the whole answer, or else of its first code block."""
    text = without_reasoning(answer)
    for candidate in (text, *fenced_blocks(text)[:1]):
        try:
            return fields(json.loads(candidate, parse_constant=_refuse))
        except (ValueError, RecursionError):
            continue
    return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _share_right(wanted: Fields | None, given: Fields | None) -> float:
    """A field that is missing counts against the answer, and so does one that was made up."""
    if wanted is None or given is None:
        return 0.0
    return sum(given.get(path) == value for path, value in wanted.items()) / len(wanted.keys() | given.keys())
