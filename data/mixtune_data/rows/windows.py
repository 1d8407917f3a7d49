"""Reads a source's files a few at a time, in windows of rows: the unit of work, shuffling and resuming."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.order import permutation
from mixtune_data.rows.reading import read_records
from mixtune_data.rows.record import Mark, Record, Row, SkippedRowError

# Stored cursors count in windows of this size, so these three are part of the run folder's format.
OPEN_FILES = 4
WINDOW_BYTES = 1 << 20
WINDOW_ROWS = 1024


class RawRow(NamedTuple):
    file: int
    line: int
    content: bytes | Row | SkippedRowError


@dataclass(frozen=True)
class WindowStart:
    """All that is needed to read a window and the rest of its pass."""

    passes: int = 0
    window: int = 0
    files_opened: int = 0
    open_files: tuple[tuple[int, Mark], ...] = ()
    """In the order in which they give their next rows."""


class Window(NamedTuple):
    start: WindowStart
    rows: list[RawRow]
    is_last: bool


@dataclass(frozen=True)
class Reading:
    """One pass over a source's files, or the rest of one."""

    files: Sequence[DataFile]
    source: SourceSpec
    seed: int | None = None
    """With a seed, files are taken in a seeded order and several at a time; without, one after the other."""
    start: WindowStart = WindowStart()

    def windows(self) -> Generator[Window, None, None]:
        count, start = len(self.files), self.start
        order = (
            range(count)
            if self.seed is None
            else permutation(count, self.seed, self.source.name, start.passes, "files").tolist()
        )
        waiting = deque(order[start.files_opened :])
        lanes = deque(self._lane(file, mark) for file, mark in start.open_files)
        try:
            while lanes or waiting:
                rows = self._fill(lanes, waiting)
                yield Window(start, rows, is_last=not lanes and not waiting)
                open_files = tuple((lane.file, lane.mark) for lane in lanes)
                start = WindowStart(start.passes, start.window + 1, count - len(waiting), open_files)
        finally:
            for lane in lanes:
                lane.records.close()

    def _lane(self, file: int, mark: Mark) -> "_Lane":
        return _Lane(file, mark, read_records(self.files[file], self.source, mark))

    def _fill(self, lanes: "deque[_Lane]", waiting: deque[int]) -> list[RawRow]:
        rows: list[RawRow] = []
        size, width = 0, 1 if self.seed is None else OPEN_FILES
        while (lanes or waiting) and size < WINDOW_BYTES and len(rows) < WINDOW_ROWS:
            while waiting and len(lanes) < width:
                lanes.append(self._lane(waiting.popleft(), Mark()))
            lane = lanes[0]
            if (record := next(lane.records, None)) is None:
                lanes.popleft()
                continue
            lane.mark = record.end
            rows.append(RawRow(lane.file, record.line, record.content))
            size += record.size
            lanes.rotate(-1)
        return rows


@dataclass
class _Lane:
    file: int
    mark: Mark
    records: Generator[Record, None, None]
