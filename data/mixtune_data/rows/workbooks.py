"""Excel workbooks: one sheet, with each cell's value as text."""

import datetime
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import expands_too_far, expansion_limit, open_plain
from mixtune_data.rows.record import Mark, Record
from mixtune_data.rows.tables import HEADER_SEARCH_ROWS, Cells, find_header, likely_header, no_header, table_records

MAX_WORKBOOK_BYTES = 1 << 30
MAX_CELLS = 50_000_000
_FILLED_CELL = re.compile(rb'\br="([A-Z]{1,3})(\d{1,10})"[^<>]*+(?<!/)>')


def workbook_records(file: DataFile, source: SourceSpec, start: Mark) -> Iterator[Record]:
    with open_plain(file) as stream:
        content = stream.read(MAX_WORKBOOK_BYTES)
    try:
        _check_size(content, file)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = workbook.get_sheet_by_name(_sheet_name(workbook, file, source.sheet))
    except (zipfile.BadZipFile, zlib.error, CalamineError) as error:
        raise UserError(
            f"{file.name} is damaged, has a password or is no .xlsx workbook ({error}). Save it again as .xlsx."
        ) from None
    header = find_header(top := list(itertools.islice(_rows(sheet), HEADER_SEARCH_ROWS)), source)
    if header is None:
        place = f"Sheet {sheet.name!r} of {file.name}"
        if others := [name for name in workbook.sheet_names if name != sheet.name]:
            place += f" (the source's sheet setting picks another: {', '.join(map(repr, others))})"
        raise no_header(place, likely_header(top), source)
    # Unlike in a CSV file, a cell beside the table is a note and not the sign of a shifted row.
    width = max(index for index, name in enumerate(header.names) if name) + 1
    yield from table_records(file, _rows(sheet, width), type(header)(header.line, header.names[:width]), source, start)


def _check_size(content: bytes, file: DataFile) -> None:
    """A sheet is loaded as a full rectangle, so one stray cell far from the others could take all memory."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        unpacked = sum(entry.file_size for entry in archive.infolist())
        if unpacked > expansion_limit(file):
            raise expands_too_far(file)
        if unpacked > MAX_WORKBOOK_BYTES:
            raise UserError(f"{file.name} unpacks to more than {MAX_WORKBOOK_BYTES >> 30} GiB. Save it as CSV.")
        for name in (name for name in archive.namelist() if "worksheets/" in name):
            columns, rows = 0, 0
            for cell in _FILLED_CELL.finditer(archive.read(name)):
                column = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(cell[1])))
                columns, rows = max(columns, column), max(rows, int(cell[2]))
            if columns * rows > MAX_CELLS:
                raise UserError(
                    f"A sheet of {file.name} spans {rows:,} rows and {columns:,} columns, more than {MAX_CELLS:,} "
                    "cells. Delete the stray cells far from the table, or save it as CSV."
                )


def _sheet_name(workbook: CalamineWorkbook, file: DataFile, wanted: str | None) -> str:
    if wanted is None:
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    else:
        names = [name for name in workbook.sheet_names if name.strip().casefold() == wanted.strip().casefold()]
    if not names:
        raise UserError(f"{file.name} has no such sheet. Set sheet to one of: {', '.join(workbook.sheet_names)}.")
    return names[0]


def _rows(sheet: CalamineSheet, width: int | None = None) -> Iterator[Cells]:
    if sheet.height:
        for line, values in enumerate(sheet.iter_rows(), 1):
            if any(value != "" for value in values):
                yield Cells(line, [_as_shown(value) for value in values[:width]])


def _as_shown(value: object) -> str:
    """A workbook stores every number as a float, and shows 15 digits of it."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(sep=" ")
    return re.sub(r"\r\n?", "\n", str(value))
