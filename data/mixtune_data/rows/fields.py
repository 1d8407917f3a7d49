"""A row's values by role, wherever they are nested. Remembers what was used, so that the rest can be judged."""

from typing import Any

from mixtune.spec import SourceSpec
from mixtune_data.rows.columns import ROLES, column_roles, find_column, path_steps, plain_name
from mixtune_data.rows.flags import SpareKeys
from mixtune_data.rows.json_values import is_blank, structured
from mixtune_data.rows.messages import find_turns, unpacked
from mixtune_data.rows.record import Row, SkippedRowError


class Fields:
    def __init__(self, row: Row, source: SourceSpec, version: int) -> None:
        self.source, self.version = source, version
        self.keys = SpareKeys(source, version)
        self.row = self.keys.without_ignored(row)
        self.names = tuple(self.row)
        self.roles = column_roles(self.names, source.columns, version)
        self.used: set[str] = set()
        for path in self.roles.paths:
            self.find(path)

    def find(self, wanted: str) -> str | None:
        """The key in `row` of a column, or of the value at a path."""
        if (column := find_column(wanted, self.row)) is not None:
            return column
        first, *steps = path_steps(wanted)
        if (root := find_column(first, self.row)) is None:
            return None
        self.row[wanted] = value_at(self.row[root], steps, wanted)
        self.used.add(root)
        return wanted

    def column(self, role: str) -> str | None:
        for name in self.roles.candidates[role]:
            if name not in self.used and not is_blank(self.row.get(name)):
                return name
        return None

    def peek(self, role: str) -> Any:
        return None if (name := self.column(role)) is None else self.row[name]

    def take(self, role: str) -> Any:
        return None if (name := self.column(role)) is None else self.use(name)

    def use(self, name: str) -> Any:
        self.used.add(name)
        return self.row[name]

    def spare(self) -> Row:
        return {name: value for name, value in self.row.items() if name not in self.used and not is_blank(value)}

    def open_request(self, role: str) -> None:
        """A logged request holds its tools and system prompt beside its messages: they become columns."""
        name = self.column(role)
        if name and isinstance(request := unpacked(self.row[name]), dict):
            holder = next((key for key in request if plain_name(key) in ROLES["messages"]), None)
            if holder is not None and find_turns(request[holder]):
                beside = self.keys.without_ignored(request)
                self.row = {**beside, **self.row, name: request[holder]}
                if holder not in self.names:
                    del self.row[holder]
                self.names = tuple(self.row)
                self.roles = column_roles(self.names, self.source.columns, self.version)


def value_at(value: Any, steps: list[str], path: str) -> Any:
    for step in steps:
        value = structured(value)
        if isinstance(value, list) and step.removeprefix("-").isdecimal():
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
            continue
        if isinstance(value, list) and len(value) > 1:
            detail = f"The path {path!r} leads through a list of {len(value)}. Put an item's number before {step!r}."
            raise SkippedRowError("missing_column", detail)
        value = value[0] if isinstance(value, list) and value else value
        value = value[key] if isinstance(value, dict) and (key := find_column(step, value)) else None
    return value


def inner_rows(fields: Fields) -> list[Row]:
    """The rows that come of looking one level deeper, for a row whose own columns make no example."""
    row, has = fields.row, fields.roles.candidates
    for name, value in row.items():
        if name not in (*has["prompt"], *has["answer"]) and not has["messages"] and find_turns(value):
            is_request = bool(has["answer"]) and not has["prompt"]
            return [{("input" if is_request else "messages") if key == name else key: one for key, one in row.items()}]
    for name, value in row.items():
        outer = {key: one for key, one in row.items() if key != name}
        items = value if isinstance(value, list) else [value]
        shares_prompt = len(items) == 1 or has["prompt"] or has["input"]
        if items and shares_prompt and all(isinstance(item, dict) for item in items) and _has_roles(items[0], fields):
            return [outer | item for item in items]
    return []


def _has_roles(item: Row, fields: Fields) -> bool:
    has = column_roles(tuple(item), fields.source.columns).candidates
    return any(has[role] for role in ("messages", "prompt", "answer", "text", "chosen")) or any(
        isinstance(inner, dict) and _has_roles(inner, fields) for inner in item.values()
    )
