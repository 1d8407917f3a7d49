"""What CSV files and workbooks share: a header somewhere near the top, and rows of cells below it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.rows.columns import column_roles, columns_advice, is_header
from mixtune_data.rows.record import Mark, Record, Row, SkippedRowError

HEADER_SEARCH_ROWS = 30


class NoHeaderError(UserError):
    columns: Sequence[str] = ()
    """Those of the row that looks most like a header."""


class Cells(NamedTuple):
    line: int
    cells: list[str] | SkippedRowError


@dataclass(frozen=True)
class Header:
    line: int
    names: tuple[str, ...]


def _filled(rows: Iterable[Cells]) -> list[Header]:
    return [
        Header(line, tuple(cell.strip() for cell in cells))
        for line, cells in rows
        if isinstance(cells, list) and any(map(str.strip, cells))
    ]


def _width(header: Header) -> int:
    return sum(map(bool, header.names))


def find_header(top: Sequence[Cells], source: SourceSpec) -> Header | None:
    """The first row that names usable columns. Above it may stand titles and notes, but no row as wide as itself."""
    rows = _filled(top)
    for index, row in enumerate(rows):
        if is_header(row.names, source):
            titles_only = all(_width(above) < max(_width(row), 2) or _is_note(above) for above in rows[:index])
            return row if titles_only else None
    return None


def _is_note(row: Header) -> bool:
    return row.names[0].startswith("#") or row.names[0].endswith(":") or row.names[0].lower().startswith("sep=")


def likely_header(top: Sequence[Cells]) -> Header:
    """The first row of the commonest width, for the message that no header was recognised."""
    rows = _filled(top)
    widths = [_width(row) for row in rows]
    return max(rows, key=lambda row: (widths.count(_width(row)), _width(row)), default=Header(0, ()))


def no_header(place: str, likely: Header, source: SourceSpec) -> UserError:
    names = [name for name in likely.names if name]
    if source.template is not None:
        advice = f"The columns are {', '.join(map(repr, names))}; template must name only these."
    else:
        advice = columns_advice(names, source)
    error = NoHeaderError(f"{place} has no header row with the columns to train. {advice}")
    error.columns = names
    return error


def table_records(
    file: DataFile, rows: Iterable[Cells], header: Header, source: SourceSpec, start: Mark
) -> Iterator[Record]:
    used = {name for names in column_roles(header.names, source.columns).candidates.values() for name in names}
    for name in header.names:
        if header.names.count(name) > 1 and (name in used or f"{{{name}}}" in (source.template or "")):
            raise UserError(f"{file.name} line {header.line} has two columns named {name!r}. Rename one of them.")
    count = start.rows
    for line, cells in rows:
        if line <= max(header.line, start.lines) or (isinstance(cells, list) and not any(map(str.strip, cells))):
            continue
        count += 1
        if isinstance(cells, SkippedRowError):
            yield Record(line, cells, 1, Mark(0, line, count))
        else:
            yield Record(line, _row(cells, header), sum(map(len, cells)) + len(cells), Mark(0, line, count))


def _row(cells: list[str], header: Header) -> Row | SkippedRowError:
    names = header.names
    if any(map(str.strip, cells[len(names) :])):
        detail = f"The row has {len(cells)} cells and the header {len(names)}. Quote a cell that holds the separator."
        return SkippedRowError("too_many_cells", detail)
    if cells[0].strip().removeprefix("\ufeff") == names[0] and tuple(map(str.strip, cells[1:])) == names[1:]:
        return SkippedRowError("repeated_header", "The row repeats the header.")
    if not names[-1] and len(cells) >= len(names) and cells[len(names) - 1].strip():
        return SkippedRowError(
            "too_many_cells", "The row has text in a last column that has no name. Name that column."
        )
    return {name: cells[index] if index < len(cells) else "" for index, name in enumerate(names) if name}
