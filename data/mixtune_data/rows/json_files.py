"""Finds the rows of JSON Lines, of a JSON array and of indented objects one after another, without parsing them."""

import codecs
import io
import re
from collections.abc import Iterator

from mixtune.errors import UserError
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import open_utf8
from mixtune_data.rows.record import MAX_ROW_BYTES, Mark, Record, too_large, wrong_encoding

_BLOCK_BYTES = 256 << 10
# A string ends with its line at the latest, so that one lost quote cannot swallow the rows after it.
_TO_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\\n]++|\\.)*+["\n])*+([\[\]{}])', re.DOTALL)
_SCALAR = re.compile(rb'(?:"(?:[^"\\\n]++|\\.)*+["\n]|[^",\]\n]++)++(?=[,\]\n])', re.DOTALL)
_BETWEEN_VALUES = re.compile(rb"(?:[\s,]|\xef\xbb\xbf)*+")
_LIST_ON_EACH_LINE = re.compile(rb"\[[^\n]*\][ \t\r]*\n\s*\[")
_OBJECT_ON_FIRST_LINE = re.compile(rb"\{[^\n]*\}")


def json_records(file: DataFile, encoding: str, start: Mark) -> Iterator[Record]:
    with open_utf8(file, encoding) as stream:
        head = stream.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    if b"\0" in head[:4]:
        raise UserError(f"{file.name}: {wrong_encoding(encoding).detail}")
    if head[:15].lower().startswith((b"<!doctype html", b"<html")):
        raise UserError(f"{file.name} is a web page, not data. Give the link that downloads the file itself.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    in_array = head.startswith(b"[") and not _LIST_ON_EACH_LINE.match(head)
    with open_utf8(file, encoding, start.offset) as stream:
        if in_array or _is_not_line_by_line(head):
            yield from _Values(stream, file, start, in_array).records()
        else:
            yield from _lines(stream, start)


def _is_not_line_by_line(head: bytes) -> bool:
    """Indented objects, or lines that end in a bare carriage return. A broken first line is neither."""
    first, _, rest = head.partition(b"\n")
    if b"}\r{" in first:
        return True
    return head.startswith(b"{") and not _OBJECT_ON_FIRST_LINE.match(first) and rest.lstrip()[:1] == b'"'


def _lines(stream: io.BufferedReader, start: Mark) -> Iterator[Record]:
    offset, lines, rows = start
    while line := stream.readline(MAX_ROW_BYTES + 1):
        size, lines = len(line), lines + 1
        while size > MAX_ROW_BYTES and not line.endswith(b"\n") and (line := stream.readline(_BLOCK_BYTES)):
            size += len(line)
        offset += size
        if size > MAX_ROW_BYTES or (size > 8 and not line.isspace()) or line.removeprefix(codecs.BOM_UTF8).strip():
            rows += 1
            yield Record(lines, too_large() if size > MAX_ROW_BYTES else line, size, Mark(offset, lines, rows))


class _Values:
    """Cuts a stream into values by counting brackets outside strings, holding one value in memory at a time."""

    def __init__(self, stream: io.BufferedReader, file: DataFile, start: Mark, in_array: bool) -> None:
        self._stream, self._file, self._in_array = stream, file, in_array
        self._offset, self._lines, self._rows = start
        self._buffer, self._at = b"", 0

    def records(self) -> Iterator[Record]:
        inside = self._in_array and self._offset > 0
        while first := self._next_byte():
            if self._in_array and first == (b"]" if inside else b"["):
                inside = not inside
                self._take(1)
                continue
            before = self._lines
            content = self._take(self._value_length(first))
            self._rows += 1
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
