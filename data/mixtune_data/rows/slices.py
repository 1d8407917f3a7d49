"""A slice: a few whole rows of a file, cut out without being parsed."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from mixtune_data.rows.record import Record

SLICE_BYTES = 16 << 10
"""Stored cursors depend on where files are cut, so this is part of the run folder's format."""
MIN_ROW_BYTES = 32
"""What a row counts for at least, since in memory even an empty one takes room."""

RowSlice = Callable[[], Iterable[Record]]
"""Parses the rows when it is called. It can be pickled."""


def slices_of(records: Iterable[Record]) -> Iterator[RowSlice]:
    """For the formats that can be cut only by parsing them."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        if (size := size + max(record.size, MIN_ROW_BYTES)) >= SLICE_BYTES:
            yield partial(iter, batch)
            batch, size = [], 0
    if batch:
        yield partial(iter, batch)
