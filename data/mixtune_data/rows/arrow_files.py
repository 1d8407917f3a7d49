"""Parquet and Arrow files, a few rows at a time."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from mixtune.errors import UserError
from mixtune_data.files.class_names import class_names_in, with_names
from mixtune_data.files.file import ClassNames, DataFile
from mixtune_data.files.opening import expands_too_far, expansion_limit, open_stored
from mixtune_data.rows.record import MAX_ROW_BYTES, Mark, Record, too_large
from mixtune_data.rows.slices import MIN_ROW_BYTES, SLICE_BYTES, RowSlice

_BATCH_ROWS = 64
_MEASURED_FILE_BYTES = 4 << 20
_ZSTD_MAGIC = re.escape(b"\x28\xb5\x2f\xfd")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class ParquetSize(NamedTuple):
    rows: int
    text_bytes: int
    row_groups: int


@contextmanager
def _blaming(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and type(error) is not OSError:
            raise
        cause = " ".join(str(error).split())
        raise UserError(
            f"{file.name} is damaged, cut short or not {file.kind} ({cause}). Copy or write it again."
        ) from None


@contextmanager
def _opened(file: DataFile) -> Iterator[Any]:
    if file.compression:
        raise UserError(f"{file.name} cannot be read while it is packed with {file.compression}. Unpack it.")
    with _blaming(file), open_stored(file) as stream:
        yield stream


def parquet_size(file: DataFile) -> ParquetSize:
    with _opened(file) as stream:
        metadata = pyarrow.parquet.read_metadata(stream)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        return ParquetSize(metadata.num_rows, sum(map(_group_bytes, groups)), metadata.num_row_groups)


def _group_bytes(group: Any) -> int:
    return int(max(group.total_byte_size, group.num_rows * MIN_ROW_BYTES, 1))


def arrow_records(file: DataFile, start: Mark, part: int = 0, parts: int = 1) -> Iterator[Record]:
    """A part of a Parquet file is a run of its row groups."""
    room = expansion_limit(file)
    with _opened(file) as stream:
        is_parquet = file.kind == "parquet"
        batches = (
            _parquet_batches(stream, file, start.rows, part, parts) if is_parquet else _arrow_batches(stream, file)
        )
        for first, batch, classes in batches:
            for at in range(max(start.rows - first, 0), batch.num_rows, _BATCH_ROWS):
                for record in _Rows(file, batch, first, at, _BATCH_ROWS, classes)():
                    if (room := room - record.size) < 0:
                        raise expands_too_far(file)
                    yield record


def arrow_slices(file: DataFile) -> Iterator[RowSlice]:
    with _opened(file) as stream:
        is_parquet = file.kind == "parquet"
        for first, batch, classes in (
            _parquet_batches(stream, file, wide=True) if is_parquet else _arrow_batches(stream, file)
        ):
            count = max(SLICE_BYTES // max(batch.nbytes // max(batch.num_rows, 1), MIN_ROW_BYTES), 1)
            for at in range(0, batch.num_rows, count):
                yield _Rows(file, batch, first, at, count, classes)


@dataclass(frozen=True)
class _Rows:
    """`count` rows of a batch, from `at` on. `first` rows of the file come before the batch."""

    file: DataFile
    batch: Any
    first: int
    at: int
    count: int
    classes: ClassNames

    def __call__(self) -> Iterator[Record]:
        with _blaming(self.file):
            rows = _short_floats(self.batch.slice(self.at, self.count)).to_pylist(maps_as_pydicts="lossy")
        for line, values in enumerate(rows, self.first + self.at + 1):
            row = with_names({name: _plain(value) for name, value in values.items()}, self.classes)
            yield Record(line, too_large() if (size := _size(row)) > MAX_ROW_BYTES else row, size, Mark(0, line, line))

    def __reduce__(self) -> tuple[Any, ...]:
        """With a copy of its own rows, since a pickled view holds the whole batch."""
        own = pyarrow.concat_batches([self.batch.slice(self.at, self.count)]).replace_schema_metadata()
        return _Rows, (self.file, own, self.first + self.at, 0, self.count, self.classes)


_Batches = Iterator[tuple[int, Any, ClassNames]]


def _parquet_batches(
    stream: Any, file: DataFile, skip: int = 0, part: int = 0, parts: int = 1, *, wide: bool = False
) -> _Batches:
    """Each batch with the number of rows before it. Row groups that end before `skip` are not read."""
    parquet = pyarrow.parquet.ParquetFile(
        stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    _refuse_expansion(stream, parquet, file)
    classes, count, first = _classes(file, parquet.schema_arrow), parquet.num_row_groups, 0
    for index in range((part + 1) * count // parts):
        group = parquet.metadata.row_group(index)
        if first + group.num_rows <= skip or index < part * count // parts:
            first += group.num_rows
            continue
        rows = min(max(group.num_rows * (1 << 20) // _group_bytes(group), 1), 4096) if wide else _BATCH_ROWS
        for batch in parquet.iter_batches(rows, row_groups=[index], use_threads=False):
            yield first, batch, classes
            first += batch.num_rows


def _refuse_expansion(stream: Any, parquet: Any, file: DataFile) -> None:
    """A dictionary lets a small file repeat a long text without end. Read as such, the texts can be measured."""
    metadata, room = parquet.metadata, expansion_limit(file)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    if sum(group.total_byte_size for group in groups) > room or metadata.num_rows * MIN_ROW_BYTES > room:
        raise expands_too_far(file)
    if file.size > _MEASURED_FILE_BYTES:
        return
    if sum(4 * group.column(index).num_values for group in groups for index in range(group.num_columns)) > room:
        raise expands_too_far(file)
    texts = [column.path for column in map(parquet.schema.column, range(metadata.num_columns))]
    try:
        for batch in pyarrow.parquet.ParquetFile(stream, metadata=metadata, read_dictionary=texts).iter_batches(
            use_threads=False
        ):
            if (room := room - sum(map(_repeated_bytes, batch.columns))) < 0:
                raise expands_too_far(file)
    except OSError as error:
        if "Not yet implemented" not in str(error):  # A column in a delta encoding cannot be read so.
            raise


def _repeated_bytes(array: Any) -> int:
    """The bytes that an array's dictionaries stand for."""
    kind = array.type
    if pyarrow.types.is_dictionary(kind) and _is_text(kind.value_type):
        import pyarrow.compute as compute

        return int(compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if pyarrow.types.is_struct(kind):
        return sum(map(_repeated_bytes, array.flatten()))
    is_list = pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind)
    return _repeated_bytes(array.flatten()) if is_list else 0


def _is_text(kind: Any) -> bool:
    return kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary())


def _unpacked_bytes(content: bytes) -> int:
    """Arrow unpacks a batch whole. Each of its zstd buffers starts with the size that it will have."""
    starts = (found.start() for found in re.finditer(_ZSTD_MAGIC, content))
    return sum(max(int.from_bytes(content[at - 8 : at], "little", signed=True), 0) for at in starts if at % 8 == 0)


def _arrow_batches(stream: Any, file: DataFile) -> _Batches:
    if file.size <= _MEASURED_FILE_BYTES:
        if _unpacked_bytes(stream.read()) > expansion_limit(file):
            raise expands_too_far(file)
        stream.seek(0)
    if stream.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        _require_end_mark(stream, file)
        batches = reader = pyarrow.ipc.open_stream(stream)
    classes, first, room = _classes(file, reader.schema), 0, expansion_limit(file)
    for batch in batches:
        batch.validate(full=True)  # Damaged offsets would point outside the data.
        room -= max(batch.nbytes + sum(map(_repeated_bytes, batch.columns)), batch.num_rows * MIN_ROW_BYTES)
        if room < 0:
            raise expands_too_far(file)
        yield first, batch, classes
        first += batch.num_rows


def _require_end_mark(stream: Any, file: DataFile) -> None:
    """Arrow takes a stream that stops between two batches for a whole one."""
    mark = _END_OF_STREAM if stream.peek(4).startswith(_END_OF_STREAM[:4]) else _END_OF_STREAM[4:]
    stream.seek(max(file.size - len(mark), 0))
    if stream.read() != mark:
        raise ValueError("it lacks the mark that ends a stream")
    stream.seek(0)


def _classes(file: DataFile, schema: Any) -> ClassNames:
    metadata = (schema.metadata or {}).get(b"huggingface", b"")
    if file.class_names or file.reader_version < 2 or b"ClassLabel" not in metadata:
        return file.class_names
    return class_names_in(json.loads(metadata).get("info", {}).get("features"))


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
