"""Reads a source in windows of rows: the unit of work and of resuming."""

import heapq
import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.order import Shuffle, permutation, spread
from mixtune_data.rows.groups import SliceGroup, read_groups
from mixtune_data.rows.parts import Parts
from mixtune_data.rows.record import Mark, Record, Row, SkippedRowError

# Stored cursors count in windows of this size, so these are part of the run folder's format.
WINDOW_BYTES = 1 << 20
WINDOW_ROWS = 1024


class RawRow(NamedTuple):
    file: int
    line: int
    """0 if the row was reached by a seek. Then `offset` is the byte at which it starts."""
    content: bytes | Row | SkippedRowError
    offset: int = 0

    @staticmethod
    def of(file: int, record: Record) -> "RawRow":
        return RawRow(file, record.line, record.content, 0 if record.line else record.end.offset - record.size)


@dataclass(frozen=True)
class WindowStart:
    """All that is needed to read a window and the rest of its pass."""

    passes: int = 0
    window: int = 0
    files_opened: int = 0
    open_files: tuple[tuple[int, Mark], ...] = ()
    """In the order in which they give their next rows. Both count parts, where files are read in parts."""
    group: int = 0
    rows_of_group: int = 0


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
    """Without one, the rows come in the order of their files."""
    start: WindowStart = WindowStart()
    shuffle: Shuffle = field(default_factory=Shuffle)

    def windows(self) -> Generator[Window, None, None]:
        if self.seed is None:
            return self._in_lanes(Shuffle(lanes=1), iter(range(self.start.files_opened, len(self.files))))
        seed = (self.seed, self.source.name, self.start.passes)
        if self.shuffle.method == "groups":
            return self._in_groups(seed)
        if self.shuffle.method == "parts":
            count = len(Parts(self.files, self.source, self.shuffle.part_bytes))
            return self._in_lanes(self.shuffle, spread(count, self.start.files_opened, *seed))
        order = permutation(len(self.files), *seed, "files").tolist()
        return self._in_lanes(self.shuffle, iter(order[self.start.files_opened :]))

    def _in_groups(self, seed: tuple[int | str, ...]) -> Generator[Window, None, None]:
        start, count = self.start, self.shuffle.groups
        number, taken = start.window, start.rows_of_group
        with closing(read_groups(self.files, self.source, count, start.group, *seed)) as groups:
            for place, group in enumerate(groups, start.group):
                rows, sizes = shuffled(group, *seed, place)
                while taken < len(rows):
                    totals = itertools.accumulate(sizes[taken : taken + WINDOW_ROWS - 1])
                    end = min(taken + 1 + sum(total < WINDOW_BYTES for total in totals), len(rows))
                    at = WindowStart(start.passes, number, group=place, rows_of_group=taken)
                    yield Window(at, rows[taken:end], is_last=place == count - 1 and end == len(rows))
                    number, taken = number + 1, end
                rows, taken = [], 0

    def _in_lanes(self, shuffle: Shuffle, waiting: Iterator[int]) -> Generator[Window, None, None]:
        start = self.start
        with closing(
            _Lanes(Parts(self.files, self.source, shuffle.part_bytes), shuffle.lanes, waiting, start)
        ) as lanes:
            while not lanes.are_done:
                rows = lanes.by_bytes() if shuffle.method == "parts" else lanes.by_turns()
                yield Window(start, rows, is_last=lanes.are_done)
                start = WindowStart(start.passes, start.window + 1, lanes.opened, lanes.marks)


def shuffled(group: SliceGroup, *seed: int | str) -> tuple[list[RawRow], list[int]]:
    """The group's rows, and their sizes."""
    rows, sizes = [], []
    for file, records in group:
        for record in records():
            rows.append(RawRow(file, record.line, record.content))
            sizes.append(record.size)
    order = permutation(len(rows), *seed, "rows").tolist()
    return [rows[index] for index in order], [sizes[index] for index in order]


class _Lane:
    def __init__(self, parts: Parts, part: int, mark: Mark) -> None:
        self.part, self.file, self.mark = part, parts.file_of(part), mark
        self.records = parts.records(part, mark)
        self.is_open = False
        self._ahead: Record | None = None

    def open(self) -> None:
        self._ahead, self.is_open = next(self.records, None), True

    def take(self) -> Record | None:
        record, self._ahead = self._ahead or next(self.records, None), None
        self.mark = record.end if record else self.mark
        return record


class _Lanes:
    """Parts that are read side by side. When one ends, the next takes its place."""

    def __init__(self, parts: Parts, width: int, waiting: Iterator[int], start: WindowStart) -> None:
        self._parts, self._width, self._waiting = parts, width, waiting
        self._lanes = deque(_Lane(parts, part, mark) for part, mark in start.open_files)
        self.opened = start.files_opened

    @property
    def are_done(self) -> bool:
        return not self._lanes and self.opened == len(self._parts)

    @property
    def marks(self) -> tuple[tuple[int, Mark], ...]:
        return tuple((lane.part, lane.mark) for lane in self._lanes)

    def _top_up(self) -> None:
        for part in itertools.islice(self._waiting, self._width - len(self._lanes)):
            self._lanes.append(_Lane(self._parts, part, Mark()))
            self.opened += 1

    def by_turns(self) -> list[RawRow]:
        rows: list[RawRow] = []
        size = 0
        while not self.are_done and size < WINDOW_BYTES and len(rows) < WINDOW_ROWS:
            self._top_up()
            lane = self._lanes[0]
            if (record := lane.take()) is None:
                self._lanes.popleft()
                continue
            rows.append(RawRow.of(lane.file, record))
            size += record.size
            self._lanes.rotate(-1)
        return rows

    def by_bytes(self) -> list[RawRow]:
        """Each lane gives as many bytes as the others, so that short rows come as often as the source has them."""
        rows: list[RawRow] = []
        size = 0
        while not self.are_done and size < WINDOW_BYTES and len(rows) < WINDOW_ROWS:
            self._top_up()
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(_Lane.open, [lane for lane in self._lanes if not lane.is_open]))
            queue = [(0, place, lane) for place, lane in enumerate(self._lanes)]
            while queue and size < WINDOW_BYTES and len(rows) < WINDOW_ROWS:
                given, place, lane = heapq.heappop(queue)
                if record := lane.take():
                    rows.append(RawRow.of(lane.file, record))
                    size += record.size
                    heapq.heappush(queue, (given + record.size, place, lane))
            self._lanes = deque(lane for _, _, lane in sorted(queue))
        return rows

    def close(self) -> None:
        for lane in self._lanes:
            lane.records.close()
