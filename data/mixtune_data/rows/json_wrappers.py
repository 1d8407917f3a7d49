"""A JSON file that is one object around its rows, as web APIs, databases and pandas export them."""

from typing import Any

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.files.splits import standard_split
from mixtune_data.rows.columns import column_roles, is_header
from mixtune_data.rows.json_values import parse_json
from mixtune_data.rows.record import Mark, Record, Row, SkippedRowError, decoded

MAX_WRAPPER_BYTES = 128 << 20
"""It is parsed whole."""
_SPEAKER_KEYS = {"role", "from"}


def unwrapped(content: bytes, file: DataFile, source: SourceSpec) -> list[Record] | None:
    """None if the content is a row itself, or no single object."""
    try:
        value = parse_json(decoded(content, source.encoding))
    except SkippedRowError:
        return None
    rows = _rows_in(value, file, source) if isinstance(value, dict) and value else None
    if not rows:
        return None
    size = len(content) // len(rows)
    return [Record(number, _row(row), size, Mark(rows=number)) for number, row in enumerate(rows, 1)]


def _rows_in(value: Row, file: DataFile, source: SourceSpec) -> list[Any] | None:
    members = list(value.values())
    all_objects = all(isinstance(member, dict) for member in members)
    numbers = dict.fromkeys(key for member in members for key in member) if all_objects else {}
    if numbers and all(map(str.isdecimal, numbers)):  # pandas' default: each column by row number
        return [{name: column.get(number) for name, column in value.items()} for number in numbers]
    if is_header(tuple(value), source):
        return None
    has = column_roles(tuple(value), source.columns).candidates
    if any(isinstance(value.get(name), str) for name in (*has["prompt"], *has["input"]) if name != "query"):
        return None  # Its list holds answers to it. An API's `query` only says how the rows were found.
    if _is_table(value):
        return [dict(zip(value["columns"], cells, strict=True)) for cells in value["data"]]
    lists: dict[str, list[Any]] = {name: member for name, member in value.items() if _holds_rows(member)}
    usable = {name: rows for name, rows in lists.items() if _is_usable(rows[0], source)}
    if len(usable) > 1:
        return _train_split(usable, file)
    if lists:
        shared = {name: value[name] for name in has["system"] if isinstance(value.get(name), str)}
        return [shared | row if isinstance(row, dict) else row for row in max((usable or lists).values(), key=len)]
    if all_objects and _are_alike(members, source):
        return members
    inner = [
        rows for member in members if isinstance(member, dict) and member and (rows := _rows_in(member, file, source))
    ]
    return inner[0] if len(inner) == 1 and _is_usable(inner[0][0], source) else None


def _are_alike(members: list[Row], source: SourceSpec) -> bool:
    """Unlike the `request` and the `response` of one row."""
    usable = sum(_is_usable(member, source) for member in members)
    return len(members) > 1 and (2 * usable > len(members) or members[0].keys() == members[1].keys())


def _is_table(value: Row) -> bool:
    names, rows = value.get("columns"), value.get("data")
    return (
        isinstance(names, list)
        and isinstance(rows, list)
        and all(isinstance(name, str) for name in names)
        and all(isinstance(cells, list) and len(cells) == len(names) for cells in rows)
    )


def _holds_rows(member: Any) -> bool:
    """A list of objects that are not the messages of one conversation."""
    return (
        isinstance(member, list) and bool(member) and isinstance(member[0], dict) and not _SPEAKER_KEYS & {*member[0]}
    )


def _is_usable(element: Any, source: SourceSpec) -> bool:
    row = _row(element)
    return isinstance(row, dict) and is_header(tuple(row), source)


def _train_split(lists: dict[str, list[Any]], file: DataFile) -> list[Any]:
    splits = {standard_split(name.lower()): rows for name, rows in lists.items()}
    if "train" in splits and splits.keys() <= {"train", "validation", "test"}:
        return splits["train"]
    raise UserError(
        f"{file.name} holds several lists of rows: {', '.join(map(repr, list(lists)[:10]))}. "
        "Save each one that is to be trained as a file of its own."
    )


def _row(element: Any) -> Row | SkippedRowError:
    if not isinstance(element, dict):
        return SkippedRowError("not_an_object", 'The row is no JSON object. Write it like {"text": "..."}.')
    if "row_idx" not in element or not isinstance(element.get("row"), dict):
        return element
    if element.get("truncated_cells"):
        return SkippedRowError("cut_short", "The Hub's viewer has cut this row short. Use hf://datasets/OWNER/NAME.")
    return dict(element["row"])
