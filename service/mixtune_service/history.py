"""A job's events in the form that curves are made from: its steps as columns of numbers, and the few others whole.

Arrow reads the stored JSON of the steps without making an object of each, which takes several times as long. A history
that has been read is kept, so a page that watches a long run costs only the events that are new.
"""

import io
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from mixtune.runs.events import EVENT, Event, StatusEvent
from mixtune_service.store.events import Events
from mixtune_service.store.records import JobRecord

Column = NDArray[np.float64]  # NaN where a step has no value
Columns = dict[str | tuple[str, str], Column]  # by field, or by source and field

METRIC = "metrics."  # begins the field of a source's named metric

_NUMBERS = ("seq", "step", "loss", "grad_norm", "learning_rate", "seconds", "tokens", "peak_memory_bytes")
_METRICS = re.compile(r'"metrics":\{("[^{}]*)\}')
_KEY = re.compile(r'("(?:[^"\\]|\\.)*"):')
_EVENTS_AT_ONCE = 20_000
_KEPT_EVENTS = 1_000_000  # about 120 MB with two sources
_KEPT_JOBS = 200


@dataclass(frozen=True)
class History:
    sources: tuple[str, ...]
    unit: str
    """`mix.unit`: what a source's `amount` counts."""
    steps: Columns
    """In the order of their events, with those that were redone."""
    others: tuple[Event, ...] = ()
    last_seq: int = 0

    @staticmethod
    def empty(sources: Sequence[str], unit: str) -> "History":
        return History(tuple(sources), unit, _columns([], sources, unit))

    def extended(self, bodies: Sequence[tuple[str, str]], last_seq: int) -> "History":
        """`bodies` are the type and the JSON of the events up to `last_seq`."""
        fresh = _columns([body for type, body in bodies if type == "step"], self.sources, self.unit)
        others = (EVENT.validate_json(body) for type, body in bodies if type != "step")
        steps = {key: np.concatenate([_of(self.steps, key), _of(fresh, key)]) for key in self.steps | fresh}
        return replace(self, steps=steps, others=(*self.others, *others), last_seq=last_seq)

    def starts(self) -> list[StatusEvent]:
        """Each time that workers began to train."""
        statuses = (event for event in self.others if isinstance(event, StatusEvent))
        return [event for event in statuses if event.status == "running" and event.step is not None]

    def standing_steps(self) -> Columns:
        """The steps that count, in order: a restart takes back what came after its checkpoint."""
        seq, step = self.steps["seq"], self.steps["step"]
        stands = np.isfinite(step)
        for start in self.starts():
            stands &= (seq > start.seq) | (step <= (start.step or 0))
        latest_first = np.flatnonzero(stands)[::-1]
        kept = latest_first[np.unique(step[latest_first], return_index=True)[1]]
        return {key: column[kept] for key, column in self.steps.items()}


class Histories:
    """Those of the jobs that were looked at last. A stored event never changes, so none goes stale."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._kept: OrderedDict[str, History] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, job: JobRecord) -> History:
        sources = tuple(source["name"] for source in job.spec["sources"])
        unit = job.spec.get("mix", {}).get("unit", "loss_tokens")
        history = self._kept.get(job.id)
        if history is None or (history.sources, history.unit) != (sources, unit):
            history = History.empty(sources, unit)
        while history.last_seq < job.last_seq:
            last_seq = min(job.last_seq, history.last_seq + _EVENTS_AT_ONCE)
            history = history.extended(self._events.bodies(job.number, history.last_seq + 1, last_seq), last_seq)
        self._keep(job.id, history)
        return history

    def _keep(self, job_id: str, history: History) -> None:
        with self._lock:
            self._kept[job_id] = history
            self._kept.move_to_end(job_id)
            events = sum(kept.last_seq for kept in self._kept.values())
            while len(self._kept) > _KEPT_JOBS or (events > _KEPT_EVENTS and len(self._kept) > 1):
                events -= self._kept.popitem(last=False)[1].last_seq


def _of(columns: Columns, key: str | tuple[str, str]) -> Column:
    return columns[key] if key in columns else np.full(len(columns["seq"]), np.nan)


def _columns(bodies: Sequence[str], sources: Sequence[str], unit: str) -> Columns:
    lines = "\n".join(bodies)
    of_source, metrics = {"loss": "loss", "weight": "weight", "amount": unit}, _metric_names(lines)
    source_type = pa.struct([*_numbers(of_source.values()), ("metrics", pa.struct(_numbers(metrics)))])
    by_source = pa.struct([(name, source_type) for name in sources])
    schema = pa.schema([*_numbers(_NUMBERS), ("skipped", pa.bool_()), ("sources", by_source)])
    table = _table(lines, 4 * max(map(len, bodies)), schema) if bodies else pa.Table.from_batches([], schema)
    columns: Columns = {name: _floats(table[name]) for name in (*_NUMBERS, "skipped")}
    for name, source in zip(sources, table["sources"].flatten(), strict=True):
        *fields, named = source.flatten()
        columns |= {(name, key): _floats(field) for key, field in zip(of_source, fields, strict=True)}
        measured = zip(metrics, named.flatten(), strict=True)
        columns |= {(name, METRIC + key): _floats(field) for key, field in measured if field.null_count < len(field)}
    return columns


def _metric_names(lines: str) -> list[str]:
    """Arrow needs them ahead: left to infer, it would also build every field that no curve uses."""
    return [json.loads(key) for key in dict.fromkeys(_KEY.findall(",".join(_METRICS.findall(lines))))]


def _numbers(names: Iterable[str]) -> list[tuple[str, pa.DataType]]:
    return [(name, pa.float64()) for name in names]


def _table(lines: str, longest_bytes: int, schema: pa.Schema) -> pa.Table:
    return pyarrow.json.read_json(
        io.BytesIO(lines.encode()),
        pyarrow.json.ReadOptions(block_size=max(1 << 20, 2 * longest_bytes)),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
    )


def _floats(column: pa.ChunkedArray) -> Column:
    """Through the buffers, since Arrow's own conversion imports pandas, which takes longer than all else here."""
    parts = [np.empty(0)]
    for chunk in column.cast(pa.float64()).chunks:
        validity, numbers = chunk.buffers()
        values = np.frombuffer(numbers, np.float64, chunk.offset + len(chunk))
        if validity is not None:
            is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=len(values), bitorder="little")
            values = np.where(is_valid, values, np.nan)
        parts.append(values[chunk.offset :])
    return np.concatenate(parts)
