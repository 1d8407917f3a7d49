"""Documents: one a file, or in a text file several with an end-of-text mark between them."""

import re
from collections.abc import Iterator
from typing import IO

from mixtune.spec import SourceSpec
from mixtune_data.documents.extraction import document_of
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import open_utf8
from mixtune_data.rows.record import MAX_ROW_BYTES, Mark, Record, Row, SkippedRowError, decoded, too_large

_BLOCK_BYTES = 256 << 10
# In backticks, the text is about the mark.
_SEPARATOR = re.compile(rb"<(?<!`<)\|(?:endoftext|end_of_text|startoftext)\|>")
_SEPARATOR_BYTES = 16
_EMPTY_LINES = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s*[\r\n])?")


def document_records(file: DataFile, source: SourceSpec, start: Mark) -> Iterator[Record]:
    offset, lines, rows = start
    if file.suffix != ".txt" or file.reader_version < 2:
        if not rows:
            with open_utf8(file, source.encoding) as stream:
                content = stream.read(MAX_ROW_BYTES + 1)
            yield Record(1, _row(content, source), len(content), Mark(rows=1))
        return
    with open_utf8(file, source.encoding, offset) as stream:
        for content, size, breaks in _between_separators(stream):
            is_whole_file = offset == 0 and size == len(content)
            gap = None if is_whole_file or len(content) > MAX_ROW_BYTES else _EMPTY_LINES.match(content)
            text = content[gap.end() :].rstrip() if gap else content
            line = lines + 1 + (gap[0].count(b"\n") if gap else 0)
            offset, lines = offset + size, lines + breaks
            if is_whole_file or text:
                rows += 1
                yield Record(line, _row(text, source), size, Mark(offset, lines, rows))


def extracted_records(file: DataFile, source: SourceSpec, start: Mark) -> Iterator[Record]:
    if not start.rows:
        document = document_of(file, source.encoding)
        row = SkippedRowError(*document.fault) if document.fault else {source.columns.text or "text": document.text}
        yield Record(1, row, len(document.text), Mark(rows=1))


def _between_separators(stream: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Each text, its size with its separator, and its line breaks. Of one that is too large, the middle is left out."""
    buffer, searched, dropped, breaks = bytearray(), 0, 0, 0
    while True:
        if found := _SEPARATOR.search(buffer, searched):
            text, size = bytes(buffer[: found.start()]), found.end()
            yield text, size + dropped, breaks + text.count(b"\n")
            del buffer[:size]
            searched = dropped = breaks = 0
        elif block := stream.read(_BLOCK_BYTES):
            middle = slice(MAX_ROW_BYTES + 1, -_SEPARATOR_BYTES)
            dropped, breaks = dropped + len(buffer[middle]), breaks + buffer[middle].count(b"\n")
            del buffer[middle]
            searched = max(len(buffer) - _SEPARATOR_BYTES, 0)
            buffer += block
        else:
            yield bytes(buffer), len(buffer) + dropped, breaks + buffer.count(b"\n")
            return


def _row(content: bytes, source: SourceSpec) -> Row | SkippedRowError:
    if len(content) > MAX_ROW_BYTES:
        return too_large()
    try:
        return {source.columns.text or "text": re.sub(r"\r\n?", "\n", decoded(content, source.encoding))}
    except SkippedRowError as skipped:
        return skipped
