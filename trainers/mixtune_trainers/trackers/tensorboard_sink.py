"""Event files in the run folder's `tensorboard/`, wherever that is stored."""

import io
import re
import time
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from mixtune_trainers.trackers.points import Ending, MetricPoint, TrackedRun

# An object in a bucket cannot grow, so the newest is written anew until it has this size.
_OBJECT_BYTES = 256 << 10
_OUR_NAME = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}\.[0-9a-f]{16}")


class TensorboardSink:
    def __init__(self, run: TrackedRun) -> None:
        self._folder = run.folder.tensorboard
        self._suffix = f".{run.id}"
        for file in self._folder.children():
            if _OUR_NAME.fullmatch(file.name) and not file.name.endswith(self._suffix):
                file.delete()  # of a start that saved nothing, and was given up for other settings
        self._begin_file()

    def write(self, points: Sequence[MetricPoint]) -> None:
        records = _records([_event(point) for point in points])
        if (path := self._file.local) and path.exists():
            with path.open("ab") as file:
                file.write(records)
            return
        self._file.write_bytes(self._content + records)
        self._content += records
        if len(self._content) > _OBJECT_BYTES:
            self._begin_file()

    def close(self, ending: Ending) -> None:
        """Every write is already whole."""

    def _begin_file(self) -> None:
        """TensorBoard reads a folder's files in the order of their names."""
        self._file = self._folder / f"events.out.tfevents.{time.time():.6f}{self._suffix}"
        self._content = _records([Event(wall_time=time.time(), file_version="brain.Event:2")])


def _event(point: MetricPoint) -> Event:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in point.values.items()]
    return Event(wall_time=point.time, step=point.step, summary=Summary(value=values))


def _records(events: Sequence[Event]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
