"""Internal: YAML or JSON as plain values that any database can store, in time and memory that the limits bound."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import ScalarNode

from mixtune.errors import UserError
from mixtune.spec.keys import join_key
from mixtune.spec.limits import MAX_BYTES, MAX_DEPTH, MAX_DIGITS, MAX_VALUES

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_INVISIBLE = {
    "\t": " Indent with spaces, not tabs.",
    "\u00a0": " The text has no-break spaces, as after copying from a web page: replace them with plain ones.",
}
_TOO_DEEP = f"The text is nested more than {MAX_DEPTH} levels deep."
_TOO_MUCH = (
    f"The text may hold {MAX_BYTES >> 10:,} KiB and {MAX_VALUES:,} values at most, with every alias written out. "
    "Data goes in a file of its own, or an upload."
)


def parse_document(content: bytes, *, yaml: bool) -> Any:
    """None for an empty one. Raises `UserError`, with the line where there is one."""
    if len(content) > MAX_BYTES:
        raise UserError(_TOO_MUCH)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError("The text is not UTF-8. Save it as UTF-8.") from None
    if text.lstrip().startswith("```"):
        raise UserError("line 1 is a Markdown fence. Remove the lines with ``` around the text.")
    return _plain(_from_yaml(text) if yaml else _from_json(text), ())


def _from_json(text: str) -> Any:
    try:
        document = json.loads(text if text.strip() else "null", object_pairs_hook=_unique, parse_int=_whole_number)
    except json.JSONDecodeError as error:
        raise UserError(f"line {error.lineno} is not valid JSON: {error.msg}.{_json_hint(text, error.pos)}") from None
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    pending = [document]
    for value in pending:
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(pending) > MAX_VALUES:
            raise UserError(_TOO_MUCH)
    return document


def _json_hint(text: str, place: int) -> str:
    if text.startswith(("//", "/*", "#"), place):
        return " JSON has no comments; YAML has."
    after_comma = text[:place].rstrip().endswith(",") and text.startswith(("}", "]"), place)
    return " Remove the comma after the last entry." if after_comma else ""


def _whole_number(digits: str) -> int:
    """One that is too long is not converted, which takes quadratic time, and is refused later under its key."""
    return int(digits) if len(digits) <= MAX_DIGITS else 10**MAX_DIGITS


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise UserError(f"the key {key[:100]!r} is given twice. Keep one.")
        mapping[key] = value
    return mapping


def _from_yaml(text: str) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Composer = _BoundedComposer
    try:
        return reader.load(text)
    except MarkedYAMLError as error:
        mark, problem = error.problem_mark or error.context_mark, str(error.problem)[:200]
        # The parser notices what was left open only where the text ends.
        if error.context_mark and "stream end" in problem.replace("end of stream", "stream end"):
            mark, problem = error.context_mark, "a quote or bracket that opens here is not closed"
        elif error.context_mark and re.search("flow (mapping|sequence)|simple key", str(error.context)):
            mark = error.context_mark
        hints = "".join(hint for character, hint in _INVISIBLE.items() if character in text)
        raise UserError(f"line {mark.line + 1} is not valid YAML: {problem}.{hints}") from None
    # ruamel asserts on an unknown %YAML version, and lets through what a tag's conversion raises.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"The text is not valid YAML: {cause}.") from None


class _BoundedComposer(Composer):
    """Stops at a limit while it reads. An alias counts as all that it stands for."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._level = self._values = self._characters = 0
        self._sizes: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._level > MAX_DEPTH:
            raise UserError(_TOO_DEEP)
        is_alias, values, characters = self.parser.check_event(AliasEvent), self._values, self._characters
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if is_alias:
            if id(node) not in self._sizes:
                raise UserError(f"line {node.start_mark.line + 1} has an anchor that is used inside itself.")
            self._count(*self._sizes[id(node)])
        else:
            is_scalar, is_key = isinstance(node, ScalarNode), index is None
            self._count(not (is_scalar and is_key and not node.anchor), len(node.value) if is_scalar else 0)
            self._sizes[id(node)] = (self._values - values, self._characters - characters)
            if is_scalar and len(node.value) > MAX_DIGITS and node.tag.endswith(":int"):
                node.value = str(10**MAX_DIGITS)  # As in `_whole_number`.
        return node

    def _count(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise UserError(_TOO_MUCH)


def _plain(value: Any, at: tuple[str | int, ...]) -> Any:
    """A copy in which aliases share nothing, so that a setting can be changed in one place alone."""
    if len(at) > MAX_DEPTH:
        raise UserError(_TOO_DEEP)
    if isinstance(value, list):
        return [_plain(inner, (*at, index)) for index, inner in enumerate(value)]
    if isinstance(value, Mapping) and all(isinstance(key, str) and not _NOT_TEXT.search(key) for key in value):
        return {key: _plain(inner, (*at, key)) for key, inner in value.items()}
    if complaint := _complaint(value):
        key = join_key(at)[:200]
        raise UserError(f"{key or 'The text'} {complaint}.", key or None)
    return value


def _complaint(value: Any) -> str | None:
    match value:
        case str():
            return "should be text without NUL characters or half surrogate pairs" if _NOT_TEXT.search(value) else None
        case float():
            return None if math.isfinite(value) else "should be a finite number"
        case int():
            return f"has more than {MAX_DIGITS} digits" if abs(value) >= 10**MAX_DIGITS else None
        case None:
            return None
        case Mapping():
            return "has a key that is not text. Put it in quotes"
    return f"should be text, but reads as a {type(value).__name__}. Put it in quotes"
