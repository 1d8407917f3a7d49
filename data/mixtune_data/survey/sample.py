"""The first rows of a few files of a streamed source: enough to check it, to judge its size and to hold some out."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.rows.reading import estimated_rows, read_records
from mixtune_data.rows.record import Record
from mixtune_data.rows.windows import RawRow

SAMPLED_FILES = 16
_SAMPLED_DOCUMENTS = 256
_SAMPLE_BYTES = 2 << 20
_SAMPLE_ROWS = 4096


class Sample(NamedTuple):
    rows: list[RawRow]
    total_rows: float
    """In the whole source; an estimate, unless it equals the number of `rows`."""


def take_sample(files: list[DataFile], source: SourceSpec, at_least: int) -> Sample:
    """From files spread evenly over the source, since shards are often sorted by kind."""
    count = max(_SAMPLED_DOCUMENTS, at_least) if all(file.kind == "document" for file in files) else SAMPLED_FILES
    chosen = sorted({index * len(files) // count for index in range(count)})

    def head(index: int) -> tuple[list[Record], float]:
        return _head(files[index], source, len(chosen), at_least)

    with ThreadPoolExecutor(8) as pool:
        heads = list(pool.map(head, chosen))
    rows = [
        RawRow(index, record.line, record.content)
        for index, (records, _) in zip(chosen, heads, strict=True)
        for record in records
    ]
    sampled_bytes = sum(files[index].size for index in chosen)
    scale = sum(file.size for file in files) / sampled_bytes if sampled_bytes else 1
    return Sample(rows, sum(total for _, total in heads) * scale)


def _head(file: DataFile, source: SourceSpec, parts: int, at_least: int) -> tuple[list[Record], float]:
    """This file's part of the sample, and the number of its rows."""
    records: list[Record] = []
    size = 0
    with closing(read_records(file, source)) as reader:
        for record in reader:
            is_full = size * parts >= _SAMPLE_BYTES or len(records) * parts >= _SAMPLE_ROWS
            if is_full and len(records) * parts >= at_least:
                return records, max(estimated_rows(file, source, records), len(records) + 1)
            records.append(record)
            size += record.size
    return records, len(records)
