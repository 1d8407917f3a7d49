"""Internal: keys such as `train.steps` and `sources[0].path`, over a spec as plain values."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mixtune.errors import UserError
from mixtune.spec.sweep import set_in

_SHORT_FORMS = {"model": "path", "hub": "repo"}
"""Sections that may be written as the value of one of their keys."""


def join_key(parts: Iterable[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")


def flatten(value: Any, at: tuple[str | int, ...] = ()) -> dict[str, Any]:
    """Every setting by its key. A list of plain values is one setting."""
    parts: Iterable[tuple[str | int, Any]]
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        parts = enumerate(value)
    else:
        return {join_key(at): value}
    return {key: leaf for part, inner in parts for key, leaf in flatten(inner, (*at, part)).items()}


def with_values(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `settings` with `values` set. A source is picked by its index or its name."""
    result = copy.deepcopy(dict(settings))
    for key, value in values.items():
        if key.startswith("sweep."):
            set_in(result, key, value)
            continue
        *parents, last = re.findall(r"[^.\[\]]+", key) or [key]
        if len(parents) > 32:
            raise UserError(f"Cannot set {key[:200]}: no setting lies so deep.", key[:200])
        node: Any = result
        for part in parents:
            slot = _slot(node, part, key)
            if isinstance(node, dict) and (node.get(slot) is None or node[slot] is True):
                node[slot] = {}
            elif part in _SHORT_FORMS and isinstance(node[slot], str):
                node[slot] = {_SHORT_FORMS[part]: node[slot]}
            node = node[slot]
        node[_slot(node, last, key)] = copy.deepcopy(value)
    return result


def _slot(node: Any, part: str, key: str) -> str | int:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise UserError(f"Cannot set {key}: what comes before {part!r} is a single value.", key)
    if part.isdecimal() and len(part) < 10 and int(part) < len(node):
        return int(part)
    for index, entry in enumerate(node):
        if isinstance(entry, dict) and entry.get("name") == part:
            return index
    raise UserError(f"Cannot set {key}: the list has no entry {part!r}. It has {len(node)}, counted from 0.", key)
