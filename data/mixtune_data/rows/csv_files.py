"""CSV and TSV. The separator is the one with which the header makes sense."""

import codecs
import csv
import functools
import io
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import open_utf8
from mixtune_data.rows.record import (
    MAX_ROW_BYTES,
    Mark,
    Record,
    SkippedRowError,
    is_wide_text,
    too_large,
    wrong_encoding,
)
from mixtune_data.rows.slices import SLICE_BYTES, RowSlice
from mixtune_data.rows.tables import (
    HEADER_SEARCH_ROWS,
    Cells,
    Header,
    find_header,
    likely_header,
    no_header,
    table_records,
)

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_HEADER_SEARCH_LINES = 200


class _Dialect(NamedTuple):
    separator: str
    spaced: bool = False
    """A space follows each separator, as people type it."""


def csv_records(file: DataFile, source: SourceSpec, start: Mark) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_utf8(file, source.encoding) as stream:
        lines = _lines(stream, file)
        top = _top_lines(lines)
        if any(line.strip() for line in top):
            dialect, header = _layout(top, file, source)
            rows = _rows(itertools.chain(top, lines), dialect, source.encoding, skip=start.lines)
            yield from table_records(file, rows, header, source, start)


def csv_slices(file: DataFile, source: SourceSpec) -> Iterator[RowSlice]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_utf8(file, source.encoding) as stream:
        top = _top_lines(_lines(stream, file))
    if not any(line.strip() for line in top):
        return
    dialect, header = _layout(top, file, source)
    read, lines = functools.partial(_records_of, file, source, dialect, header), 0
    with open_utf8(file, source.encoding) as stream:
        for block in _whole_rows(stream, dialect):
            yield functools.partial(read, block, lines)
            lines += block.count(b"\n") + (block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0)


def _records_of(
    file: DataFile, source: SourceSpec, dialect: _Dialect, header: Header, block: bytes, lines_before: int
) -> Iterator[Record]:
    rows = _rows(_lines(io.BytesIO(block), file, lines_before), dialect, source.encoding)
    return table_records(file, (Cells(lines_before + line, cells) for line, cells in rows), header, source, Mark())


def _whole_rows(stream: IO[bytes], dialect: _Dialect) -> Iterator[bytes]:
    """Cuts a table between rows. It looks only at the quotes, which is twenty times as fast as parsing."""
    separator = re.escape(dialect.separator)
    at_start = rf"(?<=[{separator}\r\n])" + (rf"|(?<={separator} )" if dialect.spaced else "")
    opened, closed = rf'(?:{at_start})"(?:[^"]++|"")*+', rf'"(?=[{separator}\r\n])'
    outside_quotes = re.compile(rf'(?:[^"]++|{opened}{closed}|(?!{at_start})")*+'.encode())
    rest_of_row = re.compile(rf'(?:[^"\r\n]++|{opened}(?:{closed}|"?\Z)|")*+(?:\r?\n|\r(?=[^\n]))'.encode())
    buffer, start = b"\n" + stream.read(SLICE_BYTES).removeprefix(codecs.BOM_UTF8), 1
    while True:
        passed = outside_quotes.match(buffer, start, start + SLICE_BYTES)
        at, held = passed.end() if passed else start, len(buffer) - start
        if row := rest_of_row.match(buffer, at):
            end = row.end()
        elif held <= MAX_ROW_BYTES and (more := stream.read(max(held, 16 * SLICE_BYTES))):
            buffer, start = buffer[start - 1 :] + more, 1
            continue
        elif held:  # the last row, or a quote that never closes
            end = buffer.find(b"\n", at) + 1 or len(buffer)
        else:
            return
        yield buffer[start:end]
        start = end


def _lines(stream: IO[bytes], file: DataFile, lines_before: int = 0) -> Iterator[str]:
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), lines_before + 1):
        if len(line) > MAX_ROW_BYTES:
            raise UserError(f"{file.name} line {number}: {too_large().detail}")
        yield line


def _is_undecoded(text: str) -> bool:
    return bool(_ESCAPED_BYTE.search(text)) or is_wide_text(text)


def _top_lines(lines: Iterator[str]) -> list[str]:
    top, size = [], 0
    for line in itertools.islice(lines, _HEADER_SEARCH_LINES):
        top.append(line)
        if (size := size + len(line)) > 1 << 20:
            break
    return top


def _layout(top: list[str], file: DataFile, source: SourceSpec) -> tuple[_Dialect, Header]:
    dialects = [_Dialect(separator) for separator in ("\t,;|" if file.suffix == ".tsv" else ",;\t|")]
    tops = {
        dialect: list(itertools.islice(_rows(top, dialect, source.encoding), HEADER_SEARCH_ROWS))
        for dialect in dialects
    }
    headers = {dialect: header for dialect in dialects if (header := find_header(tops[dialect], source))}
    if not headers:
        if _is_undecoded("".join(top[:2])):
            raise UserError(f"{file.name}: {wrong_encoding(source.encoding).detail}")
        likely = min((likely_header(rows) for rows in tops.values()), key=lambda row: (len(row.names) < 2, row.line))
        raise no_header(file.name, likely, source)
    dialect, header = max(headers.items(), key=lambda entry: len(entry[1].names))
    written = top[header.line - 1]
    spaced = written.count(dialect.separator + " ") == written.count(dialect.separator) > 0
    return dialect._replace(spaced=spaced), header


def _rows(lines: Iterable[str], dialect: _Dialect, encoding: str, skip: int = 0) -> Iterator[Cells]:
    """After a row with a stray quote, reading goes on at its second line, so that it takes no other row with it.

    The row that starts at line `skip` is the last that was read before: the lines above it are not parsed.
    """
    number = max(skip - 1, 0)
    rest = itertools.islice(lines, number, None)
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(rest, None)) is not None:
            taken.append(line)
            yield line

    def reader() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=dialect.separator, skipinitialspace=dialect.spaced, strict=True)

    parsed = reader()
    while True:
        cells: list[str] | SkippedRowError
        try:
            cells = next(parsed)
        except StopIteration:
            return
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            parsed = reader()
            cells = _despite_quotes(taken[0], dialect, error)
        if any(map(_is_undecoded, taken)):
            cells = wrong_encoding(encoding)
        yield Cells(number + 1, cells)
        number += len(taken)
        taken.clear()


def _despite_quotes(line: str, dialect: _Dialect, error: csv.Error) -> list[str] | SkippedRowError:
    """Many programs write TSV with no quoting at all, so there a quote that encloses no cell is just a character."""
    if dialect.separator == "\t" and line.count('"') % 2 == 0:
        return line.removesuffix("\n").split("\t")
    detail = f'The row has a stray quote ({error}). Put the cell in quotes, and write each quote inside it as "".'
    return SkippedRowError("invalid_csv", detail)
