"""A look all over a streamed source: enough to choose its shuffle, check it, judge its size and hold some rows out."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, TypeVar

from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import can_seek
from mixtune_data.order import Shuffle
from mixtune_data.rows.groups import GROUP_BYTES, read_groups
from mixtune_data.rows.json_files import is_json_lines
from mixtune_data.rows.parts import Parts, has_ranges
from mixtune_data.rows.reading import estimated_bytes, estimated_rows
from mixtune_data.rows.record import Mark, Record
from mixtune_data.rows.windows import RawRow, shuffled

T = TypeVar("T")

_SAMPLE_BYTES = 2 << 20
_SAMPLE_ROWS = 4096
_SAMPLED_FILES = 8
# The most text that is swept: in seconds from a disk, in seconds over a network, and when little else would mix it.
SWEPT_BYTES, SWEPT_REMOTE_BYTES, SWEPT_AT_MOST_BYTES = 2e9, 64e6, 16e9
_MAX_SWEPT_FILES = 1024
_ENOUGH_PARTS = 16
# An open range of JSON Lines takes its own size in memory, and any other open part takes megabytes.
RANGE_BYTES, _RANGE_LANES = 128 << 10, 256
PARQUET_PART_BYTES, _LANES = 4 << 20, 32


class StreamSample(NamedTuple):
    rows: list[RawRow]
    """In the order of their files and lines."""
    total_rows: float
    """In the whole source; an estimate, unless it equals the number of `rows`."""
    shuffle: Shuffle
    warnings: list[str]


def take_sample(files: list[DataFile], source: SourceSpec, at_least: int) -> StreamSample:
    shuffle, warnings = choose_shuffle(files, source)
    sample = _of_groups if shuffle.method == "groups" else _of_parts
    return StreamSample(*sample(files, source, shuffle, at_least), shuffle, warnings)


def rough_row_count(files: list[DataFile], source: SourceSpec) -> float:
    """From the first rows of some files."""
    return _of_parts(files, source, Shuffle("parts", lanes=_SAMPLED_FILES), 0)[1]


def _evenly(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def choose_shuffle(files: list[DataFile], source: SourceSpec) -> tuple[Shuffle, list[str]]:
    some = _evenly([file for file in files if file.size], _SAMPLED_FILES)
    with ThreadPoolExecutor(_SAMPLED_FILES) as pool:
        expansion = sum(pool.map(lambda file: estimated_bytes(file, source), some)) / (sum(f.size for f in some) or 1)
    text_bytes = expansion * sum(file.size for file in files)
    in_groups = Shuffle("groups", groups=max(math.ceil(text_bytes / GROUP_BYTES), 1))
    is_local = all("://" not in file.url for file in files)
    can_sweep = len(files) <= _MAX_SWEPT_FILES and text_bytes <= (SWEPT_BYTES if source.replay else SWEPT_AT_MOST_BYTES)
    if can_sweep and text_bytes <= (SWEPT_BYTES if is_local else SWEPT_REMOTE_BYTES):
        return in_groups, []
    in_parts = _in_parts(files, some, source)
    parts = len(Parts(files, source, in_parts.part_bytes))
    if can_sweep and (parts < _ENOUGH_PARTS or (is_local and in_parts.lanes < _RANGE_LANES)):
        return in_groups, []
    if parts >= _ENOUGH_PARTS:
        return in_parts, []
    warning = (
        f"Its {text_bytes / 1e9:,.0f} GB of text can be entered at only {parts} place{'s' * (parts > 1)}, so rows are "
        "trained nearly in their stored order. If they are sorted, give them as uncompressed JSON Lines, as Parquet in "
        f"small row groups, or in {_ENOUGH_PARTS} or more files."
    )
    return in_parts, [warning] * source.shuffle


def _in_parts(files: list[DataFile], some: list[DataFile], source: SourceSpec) -> Shuffle:
    if all(file.kind == "parquet" for file in files) and can_seek(files[0]):
        from mixtune_data.rows.arrow_files import parquet_size

        sizes = {file: parquet_size(file) for file in some}
        row_group = max((file.size // max(size.row_groups, 1) for file, size in sizes.items()), default=0)
        # A page has up to 1,024 values however long they are, and an open part holds a few pages.
        has_long_rows = any(size.text_bytes > 2048 * size.rows for size in sizes.values())
        lanes = _LANES // 2 if has_long_rows else _LANES
        return Shuffle("parts", lanes=lanes, part_bytes=max(row_group, PARQUET_PART_BYTES))
    if all(has_ranges(file, source) for file in files) and all(is_json_lines(f, source) and can_seek(f) for f in some):
        return Shuffle("parts", lanes=_RANGE_LANES, part_bytes=RANGE_BYTES)
    are_small = all(file.size <= RANGE_BYTES for file in files)
    return Shuffle("parts", lanes=_RANGE_LANES if are_small else _LANES)


def _is_enough(rows: int, size: int, at_least: int) -> bool:
    return rows >= at_least and (size >= _SAMPLE_BYTES or rows >= _SAMPLE_ROWS)


def _of_groups(
    files: list[DataFile], source: SourceSpec, shuffle: Shuffle, at_least: int
) -> tuple[list[RawRow], float]:
    """The run's seed plays no part, so runs that differ in it are evaluated on the same rows."""
    sample: list[RawRow] = []
    size = rows_seen = groups_seen = 0
    with closing(read_groups(files, source, shuffle.groups, 0, "sample")) as groups:
        while not _is_enough(len(sample), size, at_least) and (group := next(groups, None)) is not None:
            rows, sizes = shuffled(group, "sample")
            rows_seen, groups_seen = rows_seen + len(rows), groups_seen + 1
            for row, row_size in zip(rows, sizes, strict=True):
                if _is_enough(len(sample), size, at_least):
                    break
                sample.append(row)
                size += row_size
    return sorted(sample, key=lambda row: (row.file, row.line)), rows_seen * shuffle.groups / groups_seen


def _of_parts(files: list[DataFile], source: SourceSpec, shuffle: Shuffle, at_least: int) -> tuple[list[RawRow], float]:
    parts = Parts(files, source, shuffle.part_bytes)
    count = max(shuffle.lanes, at_least if shuffle.lanes == _RANGE_LANES else 0)
    chosen = _evenly(range(len(parts)), count)

    def head(part: int) -> tuple[list[RawRow], float]:
        """This part's share of the sample, and the number of its rows."""
        index, size = parts.file_of(part), 0
        records: list[Record] = []
        with closing(parts.records(part, Mark())) as reader:
            for record in reader:
                if _is_enough(len(records) * len(chosen), size * len(chosen), at_least):
                    if files[index].kind == "json" and shuffle.part_bytes:
                        total: float = len(records) + 1 + sum(1 for _ in reader)
                    else:
                        total = estimated_rows(files[index], source, records) / parts.count_in(index)
                    return [RawRow.of(index, record) for record in records], max(total, len(records) + 1)
                records.append(record)
                size += record.size
        return [RawRow.of(index, record) for record in records], len(records)

    with ThreadPoolExecutor(16) as pool:
        heads = list(pool.map(head, chosen))
    sampled_bytes = sum(files[index].size / parts.count_in(index) for index in map(parts.file_of, chosen))
    scale = sum(file.size for file in files) / sampled_bytes if sampled_bytes else 1
    return [row for rows, _ in heads for row in rows], sum(total for _, total in heads) * scale
