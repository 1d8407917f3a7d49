"""Excel workbooks: one sheet, with each cell's value as text.

calamine is ten times as fast as openpyxl, but holds a sheet as a full rectangle with a copy of each text in it. So
openpyxl reads a sheet that has far-off cells, or long texts that many cells share.
"""

import datetime
import io
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import ALWAYS_EXPANDABLE, expands_too_far, expansion_limit, open_plain
from mixtune_data.rows.record import Mark, Record
from mixtune_data.rows.tables import (
    HEADER_SEARCH_ROWS,
    Cells,
    Header,
    find_header,
    likely_header,
    no_header,
    table_records,
)

MAX_WORKBOOK_BYTES = 1 << 30
_MAX_COVER_ROWS = 5
"""A sheet with no header and no more rows than this is a title page, and is passed over."""
_MAX_SHEET_ROWS = 1 << 20
_MAX_SPARSE_COLUMNS = 256
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    CalamineError,
    EOFError,
    SyntaxError,
    RuntimeError,
    OSError,
    ValueError,
    LookupError,
    TypeError,
)
_FILLED_CELL = re.compile(rb"""\br=["']([A-Z]{1,3})(\d{1,10})["'][^<>]*+(?<!/)>""")
_SHARED_CELL = re.compile(rb"""\bt=["']s["'][^<>]*+>\s*<(?:\w+:)?v>\s*(\d{1,10})""")
_END_OF_STRING = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si\s*/>")


def workbook_records(file: DataFile, source: SourceSpec, start: Mark) -> Iterator[Record]:
    with open_plain(file) as stream:
        content = stream.read(MAX_WORKBOOK_BYTES)
    with _blaming(file):
        is_compact, tops = _is_compact(content, file), []
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for name in _sheet_names(workbook, file, source.sheet):
            rows = _dense_rows(workbook, name) if is_compact else iter(_sparse_rows(content, name, file))
            top = list(itertools.islice(rows, HEADER_SEARCH_ROWS))
            header = find_header(top, source)
            tops.append((name, top))
            if header is not None or len(top) > _MAX_COVER_ROWS:
                break
    if header is None:
        name, top = max(tops, key=lambda sheet: len(sheet[1]))
        place = f"Sheet {name!r} of {file.name}"
        if others := [other for other in workbook.sheet_names if other != name]:
            place += f" (the source's sheet setting picks another: {', '.join(map(repr, others))})"
        raise no_header(place, likely_header(top), source)
    # Unlike in a CSV file, a cell beside the table is a note and not the sign of a shifted row.
    width = max(index for index, name in enumerate(header.names) if name) + 1
    table = (Cells(line, cells[:width]) for line, cells in itertools.chain(top, rows) if isinstance(cells, list))
    yield from table_records(file, table, Header(header.line, header.names[:width]), source, start)


@contextmanager
def _blaming(file: DataFile) -> Iterator[None]:
    """zipfile and openpyxl raise many kinds of error on a damaged file, which is in memory by now."""
    try:
        yield
    except UserError:
        raise
    except _DAMAGE as error:
        raise UserError(
            f"{file.name} is damaged, cut short, has a password or is no .xlsx workbook ({error}). "
            "Save it again as .xlsx."
        ) from None


def _is_compact(content: bytes, file: DataFile) -> bool:
    """Whether calamine's memory would be in proportion to the file. Reading the parts also checks their sums."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        unpacked = sum(entry.file_size for entry in archive.infolist())
        if unpacked > expansion_limit(file):
            raise expands_too_far(file)
        if unpacked > MAX_WORKBOOK_BYTES:
            raise UserError(f"{file.name} unpacks to more than {MAX_WORKBOOK_BYTES >> 30} GiB. Save it as CSV.")
        names = archive.namelist()
        shared = b"".join(archive.read(name) for name in names if "sharedstrings" in name.lower())
        lengths = [len(text) for text in _END_OF_STRING.split(shared)]
        for sheet in (archive.read(name) for name in names if "worksheets/" in name.lower()):
            letters, rows, cells = {b"A"}, 0, 0
            for cell in _FILLED_CELL.finditer(sheet):
                letters.add(cell[1])
                rows, cells = max(rows, int(cell[2])), cells + 1
            columns = max(sum((code - 64) * 26**place for place, code in enumerate(reversed(one))) for one in letters)
            copied = sum(lengths[min(int(cell[1]), len(lengths) - 1)] for cell in _SHARED_CELL.finditer(sheet))
            if columns * rows > max(100_000, 20 * cells) or copied > max(ALWAYS_EXPANDABLE, 2 * unpacked):
                return False
    return True


def _sheet_names(workbook: CalamineWorkbook, file: DataFile, wanted: str | None) -> list[str]:
    if wanted is None:
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    else:
        names = [name for name in workbook.sheet_names if name.strip().casefold() == wanted.strip().casefold()]
    if not names:
        raise UserError(f"{file.name} has no such sheet. Set sheet to one of: {', '.join(workbook.sheet_names)}.")
    return names


def _dense_rows(workbook: CalamineWorkbook, name: str) -> Iterator[Cells]:
    sheet = workbook.get_sheet_by_name(name)
    return _filled(sheet.iter_rows() if sheet.height else ())


def _sparse_rows(content: bytes, name: str, file: DataFile) -> list[Cells]:
    """All at once, so that a sheet that expands too far is refused before its rows cost work."""
    import openpyxl

    rows, room = [], expansion_limit(file)
    with warnings.catch_warnings(action="ignore"):  # about the formatting that it passes over
        sheet = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)[name]
        sheet.reset_dimensions()
        for cells in itertools.islice(sheet.iter_rows(), _MAX_SHEET_ROWS):
            rows.append([_as_in_calamine(cell) for cell in cells[:_MAX_SPARSE_COLUMNS]] if cells else ())
            room -= sum(len(value) for value in rows[-1] if isinstance(value, str)) + 8 * len(cells)
            if room < 0:
                raise expands_too_far(file)
    return list(_filled(rows))


def _as_in_calamine(cell: Any) -> object:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    return "" if value is None or cell.data_type == "e" else value


def _filled(rows: Iterable[Sequence[object]]) -> Iterator[Cells]:
    for line, values in enumerate(rows, 1):
        if values and any(value != "" for value in values):
            yield Cells(line, [_as_shown(value) for value in values])


def _as_shown(value: object) -> str:
    """A workbook stores every number as a float, and shows 15 digits of it."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(sep=" ")
    return str(value).replace("\r\n", "\n").replace("\r", "\n")
