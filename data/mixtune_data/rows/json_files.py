"""Finds the rows of JSON Lines, of a JSON array and of indented objects one after another, without parsing them."""

import codecs
import functools
import io
import math
import re
from collections.abc import Iterator
from typing import IO, Literal

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import open_utf8
from mixtune_data.rows.json_wrappers import MAX_WRAPPER_BYTES, unwrapped
from mixtune_data.rows.record import MAX_ROW_BYTES, Mark, Record, too_large, wrong_encoding
from mixtune_data.rows.slices import SLICE_BYTES, RowSlice, slices_of

JsonLayout = Literal["lines", "array", "objects"]

_BLOCK_BYTES = 256 << 10
# A string ends with its line at the latest, so that one lost quote cannot swallow the rows after it.
_TO_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\\n]++|\\.)*+["\n])*+([\[\]{}])', re.DOTALL)
# A whole object that nests at most 8 deep, in one match. The outer part of the pattern takes the inner in its middle.
_NESTED = (rb'(?:[^"\[\]{}]++|"(?:[^"\\\n]++|\\.)*+["\n]|[\[{]', rb"[\]}])*+")
_NEXT_OBJECT = re.compile(rb"[\s,]*+\{" + _NESTED[0] * 8 + rb"(?!)" + _NESTED[1] * 8 + rb"\}", re.DOTALL)
_SCALAR = re.compile(rb'(?:"(?:[^"\\\n]++|\\.)*+["\n]|[^",\]\n]++)++(?=[,\]\n])', re.DOTALL)
_BETWEEN_VALUES = re.compile(rb"(?:[\s,]|\xef\xbb\xbf)*+")
_LIST_ON_EACH_LINE = re.compile(rb"\[[^\n]*\][ \t\r]*\n\s*\[")
_SECOND_OBJECT = re.compile(rb"[\r\n]\}\s*\{|\}\r\{")
_OBJECT_ON_FIRST_LINE = re.compile(rb"\{[^\n]*\}")


def json_layout(file: DataFile, encoding: str) -> JsonLayout:
    with open_utf8(file, encoding) as stream:
        head = stream.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    if b"\0" in head[:4]:
        raise UserError(f"{file.name}: {wrong_encoding(encoding).detail}")
    if head[:15].lower().startswith((b"<!doctype html", b"<html")):
        raise UserError(f"{file.name} is a web page, not data. Give the link that downloads the file itself.")
    if head.startswith(b"[") and not _LIST_ON_EACH_LINE.match(head):
        return "array"
    return "objects" if _is_not_line_by_line(head) else "lines"


def json_records(file: DataFile, source: SourceSpec, start: Mark) -> Iterator[Record]:
    layout = json_layout(file, source.encoding)
    if (wrapped := _wrapped_records(file, source, layout)) is not None:
        yield from wrapped[start.rows :]
        return
    with open_utf8(file, source.encoding, start.offset) as stream:
        yield from (
            _lines(stream, start) if layout == "lines" else _Values(stream, file, start, layout == "array").records()
        )


def is_json_lines(file: DataFile, source: SourceSpec) -> bool:
    layout = json_layout(file, source.encoding)
    return layout == "lines" and _wrapped_records(file, source, layout) is None


def _wrapped_records(file: DataFile, source: SourceSpec, layout: JsonLayout) -> list[Record] | None:
    """The rows of a file that is one object around them; None for any other file."""
    if layout == "array" or file.suffix in (".jsonl", ".ndjson") or file.reader_version < 2:
        return None
    with open_utf8(file, source.encoding) as stream:
        if layout == "lines":
            lines = (line for line in iter(lambda: stream.readline(MAX_WRAPPER_BYTES + 1), b"") if line.strip())
            content = next(lines, b"")
            if len(content) <= MAX_WRAPPER_BYTES and next(lines, None):
                return None
        else:
            content = stream.read(_BLOCK_BYTES)
            if _SECOND_OBJECT.search(content):
                return None
            content += stream.read(MAX_WRAPPER_BYTES + 1 - len(content))
    return unwrapped(content, file, source) if len(content) <= MAX_WRAPPER_BYTES else None


def json_slices(file: DataFile, source: SourceSpec) -> Iterator[RowSlice]:
    layout = json_layout(file, source.encoding)
    if (wrapped := _wrapped_records(file, source, layout)) is not None:
        return slices_of(wrapped)
    return _line_slices(file, source) if layout == "lines" else _value_slices(file, source, layout == "array")


def _value_slices(file: DataFile, source: SourceSpec, in_array: bool) -> Iterator[RowSlice]:
    rows = 0
    with open_utf8(file, source.encoding) as stream:
        for _, block, _, end in _Values(stream, file, Mark(), in_array).records(join_below=SLICE_BYTES):
            if isinstance(block, bytes):
                yield functools.partial(_values_of, file, block, Mark(0, end.lines - block.count(b"\n"), rows))
            rows = end.rows


def _values_of(file: DataFile, block: bytes, start: Mark) -> Iterator[Record]:
    return _Values(io.BytesIO(block + b"\n"), file, start, in_array=False).records()


def _line_slices(file: DataFile, source: SourceSpec) -> Iterator[RowSlice]:
    lines = 0
    with open_utf8(file, source.encoding) as stream:
        while block := stream.read(SLICE_BYTES):
            block += stream.readline(MAX_ROW_BYTES + 1)
            if not block.endswith(b"\n"):
                _skip_line(stream)
            yield functools.partial(_lines_of, block, lines)
            lines += block.count(b"\n") + (not block.endswith(b"\n"))


def _lines_of(block: bytes, lines_before: int) -> Iterator[Record]:
    return _lines(io.BytesIO(block), Mark(lines=lines_before))


def json_range(file: DataFile, encoding: str, low: int, high: int, start: Mark) -> list[Record]:
    """The rows of JSON Lines that begin between two offsets. After a seek nobody knows their lines, so those are 0."""
    with open_utf8(file, encoding, start.offset or max(low - 1, 0)) as stream:
        if low and not start.offset:
            start = Mark(low - 1 + _skip_line(stream, high - low + 1))
        records = list(_lines(stream, start, high))
    return [record._replace(line=0) for record in records] if low else records


def _skip_line(stream: IO[bytes], at_most: float = math.inf) -> int:
    size = 0
    while size < at_most and (piece := stream.readline(_BLOCK_BYTES)):
        size += len(piece)
        if piece.endswith(b"\n"):
            break
    return size


def _is_not_line_by_line(head: bytes) -> bool:
    """Indented objects, or lines that end in a bare carriage return. A broken first line is neither."""
    first, _, rest = head.partition(b"\n")
    if b"}\r{" in first:
        return True
    if first.rstrip().endswith(b"[") and first.startswith(b"{"):  # {"rows": [ with a row on each line below
        return rest[:1].isspace() or rest.partition(b"\n")[0].rstrip().endswith(b",")
    return head.startswith(b"{") and not _OBJECT_ON_FIRST_LINE.match(first) and rest.lstrip()[:1] == b'"'


def _lines(stream: IO[bytes], start: Mark, end: float = math.inf) -> Iterator[Record]:
    offset, lines, rows = start
    while offset < end and (line := stream.readline(MAX_ROW_BYTES + 1)):
        size, lines = len(line), lines + 1
        if size > MAX_ROW_BYTES and not line.endswith(b"\n"):
            size += _skip_line(stream)
        offset += size
        if size > MAX_ROW_BYTES or (size > 8 and not line.isspace()) or line.removeprefix(codecs.BOM_UTF8).strip():
            rows += 1
            yield Record(lines, too_large() if size > MAX_ROW_BYTES else line, size, Mark(offset, lines, rows))


class _Values:
    """Cuts a stream into values by counting brackets outside strings, holding one value in memory at a time."""

    def __init__(self, stream: IO[bytes], file: DataFile, start: Mark, in_array: bool) -> None:
        self._stream, self._file, self._in_array = stream, file, in_array
        self._offset, self._lines, self._rows = start
        self._buffer, self._at = b"", 0

    def records(self, join_below: int = 0) -> Iterator[Record]:
        """A record that is smaller than `join_below` takes in the objects after it."""
        inside = self._in_array and self._offset > 0
        while first := self._next_byte():
            if self._in_array and first == (b"]" if inside else b"["):
                inside = not inside
                self._take(1)
                continue
            before = self._lines
            length, self._rows = self._value_length(first), self._rows + 1
            while length < join_below and (found := _NEXT_OBJECT.match(self._buffer, self._at + length)):
                length, self._rows = found.end() - self._at, self._rows + 1
            content = self._take(length)
            # Where all rows share one line, their number is the only useful place.
            line = max(before + 1, self._rows)
            yield Record(line, content, len(content), Mark(self._offset, self._lines, self._rows))
        if inside:
            raise self._unfinished()

    def _next_byte(self) -> bytes:
        while True:
            gap = _BETWEEN_VALUES.match(self._buffer, self._at)
            self._take(gap.end() - self._at if gap else 0)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _value_length(self, first: bytes) -> int:
        if first in b"]}":
            return 1
        depth = length = 0
        pattern = _TO_NEXT_BRACKET if first in b"[{" else _SCALAR
        while True:
            while found := pattern.match(self._buffer, self._at + length):
                length = found.end() - self._at
                if pattern is _SCALAR or not (depth := depth + (1 if found[1] in b"[{" else -1)):
                    return length
            if len(self._buffer) - self._at > MAX_ROW_BYTES:
                raise UserError(f"{self._file.name} line {self._lines + 1}: {too_large().detail}")
            if not self._read_more():
                raise self._unfinished()

    def _read_more(self) -> bool:
        block = self._stream.read(max(_BLOCK_BYTES, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)

    def _take(self, length: int) -> bytes:
        taken = self._buffer[self._at : self._at + length]
        self._at += length
        self._offset += length
        self._lines += taken.count(b"\n")
        return taken

    def _unfinished(self) -> UserError:
        return UserError(
            f"{self._file.name} ends before its JSON does: it is cut short, or a bracket or quote is missing after "
            f"line {self._lines + 1}."
        )
