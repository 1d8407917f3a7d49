"""A source that is too large to sweep, as parts that are read side by side.

A part is a range of a JSON Lines file, a run of a Parquet file's row groups, or else a whole file.
"""

import bisect
import functools
import itertools
from collections.abc import Generator, Sequence

from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.files.opening import is_utf8
from mixtune_data.rows.json_files import is_json_lines, json_range
from mixtune_data.rows.reading import read_records
from mixtune_data.rows.record import Mark, Record


def has_ranges(file: DataFile, source: SourceSpec) -> bool:
    """Whether an offset in the file is an offset in its JSON."""
    return file.kind == "json" and not file.compression and not file.class_names and is_utf8(source.encoding)


class Parts:
    def __init__(self, files: Sequence[DataFile], source: SourceSpec, part_bytes: int) -> None:
        self._files, self._source = files, source
        counts = (max(file.size // part_bytes, 1) if part_bytes else 1 for file in files)
        self._before = [0, *itertools.accumulate(counts)]
        self._is_lines = functools.cache(lambda index: is_json_lines(files[index], source))

    def __len__(self) -> int:
        return self._before[-1]

    def file_of(self, part: int) -> int:
        return bisect.bisect(self._before, part) - 1

    def count_in(self, file: int) -> int:
        return self._before[file + 1] - self._before[file]

    def records(self, part: int, start: Mark) -> Generator[Record, None, None]:
        index = self.file_of(part)
        file, number, count = self._files[index], part - self._before[index], self.count_in(index)
        if count > 1 and file.kind == "parquet":
            from mixtune_data.rows.arrow_files import arrow_records

            yield from arrow_records(file, start, number, count)
        elif count > 1 and self._is_lines(index):
            low, high = number * file.size // count, (number + 1) * file.size // count
            yield from json_range(file, self._source.encoding, low, high, start)
        elif number == 0:
            yield from read_records(file, self._source, start)
