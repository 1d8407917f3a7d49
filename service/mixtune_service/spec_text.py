"""A spec as the YAML that a person edits: written out, changed in place, and searched for a setting's line. Pure."""

import io
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from mixtune.errors import UserError
from mixtune.spec.document import parse_document

_UNFOLDED = 1 << 20
_LEADING_KEYS = ("name", "model", "sources")
_COMMENT_LINE = re.compile(r"^[ \t]*(#.*?)[ \t\r]*$", re.MULTILINE)


def as_yaml(settings: dict[str, Any]) -> str:
    text = io.StringIO()
    if settings:
        _editor().dump(settings, text)
    return text.getvalue()


def rewritten(text: str, settings: dict[str, Any]) -> str:
    """`text`, which is valid YAML, made to say `settings`. What does not change keeps its spelling and its comments."""
    document = _editor().load(text) or CommentedMap()
    for position, key in enumerate(key for key in _LEADING_KEYS if key in settings):
        if key not in document:
            document.insert(min(position, len(document)), key, None)
    in_place = as_yaml(_changed(document, settings))
    # ruamel hangs a comment on the value before it, so removing that value would take the comment along.
    lost = Counter(_COMMENT_LINE.findall(text)) - Counter(_COMMENT_LINE.findall(in_place))
    in_place = _lines(lost.elements()) + in_place
    return in_place if _says(in_place, settings) else _lines(_COMMENT_LINE.findall(text)) + as_yaml(settings)


def lines_of(params: Iterable[str], text: str) -> list[int | None]:
    """The line of each setting such as `sources[0].path`; for one that is missing, of the section that lacks it."""
    root = YAML(typ="safe", pure=True).compose(text)
    return [_line_of(param, root) for param in params]


def _editor() -> YAML:
    editor = YAML()
    editor.indent(mapping=2, sequence=4, offset=2)
    editor.width = _UNFOLDED
    editor.preserve_quotes = True
    return editor


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _changed(old: Any, new: Any) -> Any:
    if _same(old, new):
        return old
    if isinstance(old, CommentedMap) and isinstance(new, dict) and new:
        for key in [key for key in old if key not in new]:
            del old[key]
        for key, value in new.items():
            old[key] = _changed(old.get(key), value)
        return old
    if isinstance(old, CommentedSeq) and isinstance(new, list) and new:
        _change_items(old, new)
        return old
    return new


def _change_items(old: CommentedSeq, new: list[Any]) -> None:
    """Where the number of items changes, an item is known by its name, so that it keeps its own comments."""
    for index, item in enumerate(new):
        while len(old) > len(new) and _name(old[index]) != _name(item):
            del old[index]
        if len(old) < len(new) and (index == len(old) or _name(old[index]) != _name(item)):
            old.insert(index, item)
        else:
            old[index] = _changed(old[index], item)
    while len(old) > len(new):
        del old[len(new)]


def _name(item: Any) -> Any:
    return item.get("name") if isinstance(item, dict) else item


def _same(one: Any, other: Any) -> bool:
    """As a browser sees them, which has one type of number."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _says(text: str, settings: dict[str, Any]) -> bool:
    """Not so, for one, after a change to a value that an alias shares."""
    try:
        return _same(parse_document(text.encode(), yaml=True) or {}, settings)
    except UserError:
        return False


def _line_of(param: str, node: Node | None) -> int | None:
    line = None
    for part in re.findall(r"[^.\[\]]+", param):
        children = {}
        if isinstance(node, MappingNode):
            children = {key.value: (key, value) for key, value in node.value}
        elif isinstance(node, SequenceNode):
            children = {str(index): (item, item) for index, item in enumerate(node.value)}
        if part not in children:
            break
        start, node = children[part]
        line = start.start_mark.line + 1
    return line
