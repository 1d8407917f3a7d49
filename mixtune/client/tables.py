"""Internal: a `Dataset` or a `DataFrame` as a file to upload. Their libraries are never imported here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mixtune.errors import UserError


def is_table(value: object) -> bool:
    return any(hasattr(value, method) for method in ("save_to_disk", "to_parquet"))


def saved(table: Any, folder: Path) -> str:
    """Its path, in a new `folder`."""
    folder.mkdir()
    if hasattr(table, "save_to_disk"):  # which keeps its splits, and the names of its classes
        table.save_to_disk(str(path := folder / "dataset"))
    elif hasattr(table, "to_json"):  # pandas, whose columns of mixed types Parquet would refuse
        table = table.reset_index() if any(name not in (None, *table.columns) for name in table.index.names) else table
        if not table.columns.is_unique:
            raise UserError("The DataFrame has two columns of one name. Rename one of them.")
        settings = {"orient": "records", "lines": True, "date_format": "iso", "double_precision": 15}
        table.to_json(path := folder / "table.jsonl", default_handler=str, **settings)
    else:
        table.to_parquet(str(path := folder / "table.parquet"))
    return str(path)


def with_saved_tables(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A spec's settings, with a path for each table that is a source, or a source's `path` or `eval_path`."""

    def source(given: Any, index: int) -> Any:
        given = {"path": given} if is_table(given) else given
        if not isinstance(given, Mapping):
            return given
        tables = [key for key in ("path", "eval_path") if is_table(given.get(key))]
        return {**given, **{key: saved(given[key], folder / f"{index}-{key}") for key in tables}}

    settings = dict(settings)
    if isinstance(sources := settings.get("sources"), list | tuple):
        settings["sources"] = [source(one, index) for index, one in enumerate(sources)]
    return settings
