"""The one way into a file of any format."""

import re
from collections.abc import Generator, Sequence

from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import estimated_text_bytes, open_utf8
from mixtune_data.rows.csv_files import csv_records
from mixtune_data.rows.json_files import json_records
from mixtune_data.rows.json_values import parse_json
from mixtune_data.rows.record import MAX_ROW_BYTES, Mark, Record, Row, SkippedRowError, decoded, too_large

_START = Mark()


def read_records(file: DataFile, source: SourceSpec, start: Mark = _START) -> Generator[Record, None, None]:
    """The file's rows after `start`. A broken row is a record too; a damaged file raises `UserError`."""
    match file.kind:
        case "json":
            yield from json_records(file, source.encoding, start)
        case "table":
            yield from csv_records(file, source, start)
        case "workbook":
            from mixtune_data.rows.workbooks import workbook_records

            yield from workbook_records(file, source, start)
        case "parquet" | "arrow":
            from mixtune_data.rows.arrow_files import arrow_records

            yield from arrow_records(file, start)
        case "document" if start.rows == 0:
            yield _document(file, source)


def _document(file: DataFile, source: SourceSpec) -> Record:
    with open_utf8(file, source.encoding) as stream:
        content = stream.read(MAX_ROW_BYTES + 1)
    try:
        if len(content) > MAX_ROW_BYTES:
            raise too_large()
        text = re.sub(r"\r\n?", "\n", decoded(content, source.encoding))
    except SkippedRowError as skipped:
        return Record(1, skipped, len(content), Mark(rows=1))
    return Record(1, {source.columns.text or "text": text}, len(content), Mark(rows=1))


def parse_row(content: bytes | Row | SkippedRowError, source: SourceSpec) -> Row:
    if isinstance(content, SkippedRowError):
        raise content
    if not isinstance(content, bytes):
        return content
    value = parse_json(decoded(content, source.encoding).rstrip().removesuffix(","))
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {source.columns.messages or "messages": value}
    raise SkippedRowError("not_an_object", 'The row is no JSON object. Write it like {"text": "..."}.')


def estimated_rows(file: DataFile, source: SourceSpec, first: Sequence[Record]) -> float:
    """How many rows a file has, judged from its first ones."""
    if file.kind == "parquet":
        from mixtune_data.rows.arrow_files import parquet_rows

        return parquet_rows(file)
    if file.kind in ("workbook", "document"):
        return sum(1 for _ in read_records(file, source))
    text_bytes = file.size if file.kind == "arrow" else estimated_text_bytes(file, source.encoding)
    return len(first) * max(text_bytes / (first[-1].end.offset or sum(record.size for record in first)), 1)
