"""`datasets` stores a class as a number, and its name in the metadata. The name is what is trained."""

from collections.abc import Iterator
from typing import Any

from mixtune_data.files.file import ClassNames


def class_names_in(features: Any) -> ClassNames:
    """`features` is as `datasets.Features.to_dict` gives it."""
    return tuple(_below(features, ()))


def _below(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    if isinstance(feature, list) and feature:
        yield from _below(feature[0], path)
    elif isinstance(feature, dict) and not isinstance(feature.get("_type"), str):
        for name, inner in feature.items():
            yield from _below(inner, (*path, name))
    elif isinstance(feature, dict) and feature["_type"] == "ClassLabel" and isinstance(feature.get("names"), list):
        yield path, tuple(map(str, feature["names"]))
    elif isinstance(feature, dict):
        yield from _below(feature.get("feature"), path)


def with_names(row: dict[str, Any], classes: ClassNames) -> dict[str, Any]:
    for path, names in classes:
        row = _named(row, path, names)
    return row


def _named(value: Any, path: tuple[str, ...], names: tuple[str, ...]) -> Any:
    """A number that names no class, such as the -1 of a row with no label, becomes a missing value."""
    if isinstance(value, list):
        return [_named(inner, path, names) for inner in value]
    if path:
        has_column = isinstance(value, dict) and path[0] in value
        return value | {path[0]: _named(value[path[0]], path[1:], names)} if has_column else value
    if type(value) is int:
        return names[value] if 0 <= value < len(names) else None
    return value
