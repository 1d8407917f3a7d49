"""The ways into a file of any format: from a mark on, or in slices."""

import re
from collections.abc import Generator, Iterator, Sequence

from mixtune.spec import SourceSpec
from mixtune_data.files.class_names import with_names
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import estimated_text_bytes
from mixtune_data.rows.csv_files import csv_records, csv_slices
from mixtune_data.rows.documents import document_records, extracted_records
from mixtune_data.rows.json_files import json_records, json_slices
from mixtune_data.rows.json_values import parse_json
from mixtune_data.rows.record import Mark, Record, Row, SkippedRowError, decoded
from mixtune_data.rows.slices import RowSlice, slices_of

_START = Mark()
_WORKBOOK_EXPANSION = 4


def read_records(file: DataFile, source: SourceSpec, start: Mark = _START) -> Generator[Record, None, None]:
    """The file's rows after `start`. A broken row is a record too; a damaged file raises `UserError`."""
    match file.kind:
        case "json":
            yield from _with_class_names(json_records(file, source, start), file, source)
        case "table":
            yield from _with_class_names(csv_records(file, source, start), file, source)
        case "workbook":
            from mixtune_data.rows.workbooks import workbook_records

            yield from workbook_records(file, source, start)
        case "parquet" | "arrow":
            from mixtune_data.rows.arrow_files import arrow_records

            yield from arrow_records(file, start)
        case "document":
            yield from document_records(file, source, start)
        case "extracted":
            yield from extracted_records(file, source, start)


def read_slices(file: DataFile, source: SourceSpec) -> Iterator[RowSlice]:
    """The same rows as `read_records`."""
    if file.kind in ("parquet", "arrow"):
        from mixtune_data.rows.arrow_files import arrow_slices

        return arrow_slices(file)
    if file.kind == "table" and not file.class_names:
        return csv_slices(file, source)
    if file.kind == "json" and not file.class_names:
        return json_slices(file, source)
    return slices_of(read_records(file, source))


def _with_class_names(records: Iterator[Record], file: DataFile, source: SourceSpec) -> Iterator[Record]:
    def named(record: Record) -> Record:
        try:
            row = parse_row(record.content, source)
        except SkippedRowError:
            return record
        if file.kind == "table":
            columns = (path[0] for path, _ in file.class_names)
            row |= {name: int(row[name]) for name in columns if re.fullmatch(r"-?[0-9]{1,9}", row.get(name, ""))}
        return record._replace(content=with_names(row, file.class_names))

    return map(named, records) if file.class_names else records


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


def estimated_bytes(file: DataFile, source: SourceSpec) -> float:
    """How much text a file holds."""
    match file.kind:
        case "parquet":
            from mixtune_data.rows.arrow_files import parquet_size

            return parquet_size(file).text_bytes
        case "arrow":
            return file.size
        case "extracted":
            return sum(record.size for record in extracted_records(file, source, _START))
        case "workbook":
            return _WORKBOOK_EXPANSION * file.size
    return estimated_text_bytes(file, source.encoding)


def estimated_rows(file: DataFile, source: SourceSpec, first: Sequence[Record]) -> float:
    """How many rows a file has, judged from its first ones."""
    if file.kind == "parquet":
        from mixtune_data.rows.arrow_files import parquet_size

        return parquet_size(file).rows
    if file.kind == "workbook":
        return sum(1 for _ in read_records(file, source))
    read_bytes = first[-1].end.offset or sum(record.size for record in first)
    return len(first) * max(estimated_bytes(file, source) / max(read_bytes, 1), 1)
