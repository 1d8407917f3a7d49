"""Parquet and Arrow files, a few rows at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow
import pyarrow.parquet

from mixtune.errors import UserError
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import expands_too_far, expansion_limit, open_stored
from mixtune_data.rows.record import MAX_ROW_BYTES, Mark, Record, too_large

_BATCH_ROWS = 64


@contextmanager
def _opened(file: DataFile) -> Iterator[Any]:
    if file.compression:
        raise UserError(f"{file.name} cannot be read while it is packed with {file.compression}. Unpack it.")
    try:
        with open_stored(file) as stream:
            yield stream
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        if isinstance(error, OSError) and type(error) is not OSError:
            raise
        raise UserError(
            f"{file.name} is damaged, cut short or not {file.kind} ({error}). Copy or write it again."
        ) from None


def parquet_rows(file: DataFile) -> int:
    with _opened(file) as stream:
        return int(pyarrow.parquet.ParquetFile(stream).metadata.num_rows)


def arrow_records(file: DataFile, start: Mark) -> Iterator[Record]:
    room = expansion_limit(file)
    with _opened(file) as stream:
        batches = _parquet_batches(stream, file, start.rows) if file.kind == "parquet" else _arrow_batches(stream)
        for first, batch in batches:
            for at in range(max(start.rows - first, 0), batch.num_rows, _BATCH_ROWS):
                rows = _short_floats(batch.slice(at, _BATCH_ROWS)).to_pylist(maps_as_pydicts="lossy")
                for line, values in enumerate(rows, first + at + 1):
                    row = {name: _plain(value) for name, value in values.items()}
                    if (room := room - (size := _size(row))) < 0:
                        raise expands_too_far(file)
                    yield Record(line, too_large() if size > MAX_ROW_BYTES else row, size, Mark(0, line, line))


def _parquet_batches(stream: Any, file: DataFile, skip: int) -> Iterator[tuple[int, Any]]:
    """Each batch with the number of rows before it. Row groups that end before `skip` are not read."""
    parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=4 << 20, pre_buffer=False)
    groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    if sum(group.total_byte_size for group in groups) > expansion_limit(file):
        raise expands_too_far(file)
    first = 0
    for index, group in enumerate(groups):
        if first + group.num_rows <= skip:
            first += group.num_rows
            continue
        for batch in parquet.iter_batches(_BATCH_ROWS, row_groups=[index], use_threads=False):
            yield first, batch
            first += batch.num_rows


def _arrow_batches(stream: Any) -> Iterator[tuple[int, Any]]:
    if stream.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(stream)
    first = 0
    for batch in batches:
        yield first, batch
        first += batch.num_rows


def _short_floats(batch: Any) -> Any:
    """Widened to a Python float, a 32-bit 0.1 would read 0.10000000149011612."""
    for index, column in enumerate(batch.columns):
        if column.type == pyarrow.float32():
            batch = batch.set_column(index, batch.schema.names[index], column.cast("string").cast("double"))
    return batch


def _plain(value: Any) -> Any:
    """As JSON would hold it. Arrow gives every struct the fields of all the others, as nulls: those go."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    return value if value is None or isinstance(value, str | bytes | int | float) else str(value)


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 4 + (len(value) if isinstance(value, str | bytes) else 0)
