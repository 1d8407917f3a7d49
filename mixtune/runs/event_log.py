"""Events in the run folder: immutable JSON Lines segments, each named for the `seq` it starts with."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Self

from mixtune.runs.events import EVENT, Event
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location, retried

_SEGMENT_SECONDS = 1.0


def _segments(folder: RunFolder) -> list[tuple[int, Location]]:
    named = ((file.name.removesuffix(".jsonl"), file) for file in folder.events.children())
    return [(int(first), file) for first, file in named if first.isdecimal()]


def _read(segment: Location) -> list[Event]:
    return [EVENT.validate_json(line) for line in segment.read_bytes().splitlines()]


def read_events(folder: RunFolder, after: int = 0) -> Iterator[Event]:
    """The stored events whose `seq` is above `after`, in order."""
    segments = _segments(folder)
    start = max((index for index, (first, _) in enumerate(segments) if first <= after + 1), default=0)
    for _, segment in segments[start:]:
        yield from (event for event in _read(segment) if event.seq > after)


class EventLog:
    """Numbers events and stores them behind the caller's back, a segment a second at most.

    `on_stored` sees an event only once it is in the folder, so no reader ever knows one that a crash could take back.
    """

    def __init__(self, folder: RunFolder, on_stored: Callable[[Sequence[Event]], None] = lambda events: None) -> None:
        self._folder = folder
        self._on_stored = on_stored
        segments = _segments(folder)
        self._seq = _read(segments[-1][1])[-1].seq if segments else 0
        self._pending: list[Event] = []
        self._numbering = threading.Lock()
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._store_often, name="event-log", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._closed.set()
        self._thread.join()

    def append(self, event: Event) -> Event:
        with self._numbering:
            self._seq += 1
            event = event.model_copy(update={"seq": self._seq, "time": event.time or time.time()})
            self._pending.append(event)
        return event

    def flush(self) -> None:
        with self._writing:
            events = list(self._pending)
            if not events:
                return
            lines = b"".join(EVENT.dump_json(event) + b"\n" for event in events)
            (self._folder.events / f"{events[0].seq:012d}.jsonl").write_bytes(lines)
            del self._pending[: len(events)]
            self._on_stored(events)

    def join_segments(self) -> None:
        """Stores what is pending, and writes `events.jsonl`."""
        self.flush()
        _join(self._folder)

    def _store_often(self) -> None:
        while not self._closed.wait(_SEGMENT_SECONDS):
            try:
                self.flush()
            except OSError:
                continue  # The events stay pending, and the flush before the next checkpoint raises.


@retried
def _join(folder: RunFolder) -> None:
    with folder.events_file.open_write() as joined:
        for _, segment in _segments(folder):
            joined.write(segment.read_bytes())
