"""What a run had learned at each evaluation, from its events and from its held-out rows' own losses."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mixtune.runs.events import EvalEvent, StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.spec import JobSpec, SelfReplaySpec
from mixtune.spec.job import stored_spec
from mixtune_service.store.records import JobRecord
from mixtune_service.store.store import Store

Values = NDArray[np.float64]

_SAME_START = 0.01


@dataclass(frozen=True)
class Reading:
    step: int
    progress: float
    change: float
    """Of held-out loss on the run's own sources, relative to step 0."""
    metric: float | None
    """The one that leads, where the evaluation has it."""
    within_budget: bool


@dataclass(frozen=True)
class Learning:
    job: JobRecord
    spec: JobSpec
    run: RunFolder
    sources: list[str]
    """Those that it is meant to learn, and has held-out rows of."""
    readings: list[Reading]

    @classmethod
    def of(cls, job: JobRecord, store: Store) -> Self:
        spec, total = stored_spec(job.spec), 1
        evaluations: dict[int, EvalEvent] = {}
        for event in store.events.of_types(job, "status", "eval"):
            if isinstance(event, EvalEvent):
                evaluations[event.step] = event
            elif isinstance(event, StatusEvent) and event.total_steps:  # What came after its checkpoint is redone.
                total = event.total_steps
                evaluations = {step: one for step, one in evaluations.items() if step <= (event.step or 0)}
        first = evaluations.pop(0, None)
        own = [one.name for one in spec.sources if not one.replay and one.weight != 0]
        own = [name for name in own if first and name in first.sources]
        readings = [_reading(spec, own, first, one, total) for one in evaluations.values() if first and own]
        return cls(job, spec, store.places.run(job), own, [one for one in readings if np.isfinite(one.change)])

    def row_values(self, step: int, name: str = "loss") -> Values:
        """Of each held-out example. Empty where the run has not stored them."""
        try:
            stored = json.loads(self.run.row_losses(step).read_bytes())
        except FileNotFoundError:
            return np.empty(0)
        rows: list[Any] = [row for source in self.sources for row in stored.get(source, ())]
        return np.array([(row if isinstance(row, dict) else {"loss": row}).get(name) for row in rows], float)

    def starts_like(self, other: "Learning") -> bool:
        """The same model on the same rows, so that their losses can be compared row by row."""
        mine, theirs = self.row_values(0), other.row_values(0)
        same_rows = len(mine) == len(theirs) > 0 and np.abs(mine - theirs).sum() <= _SAME_START * mine.sum()
        return bool(same_rows) and [one.beta for one in self.spec.sources] == [one.beta for one in other.spec.sources]


def leading(spec: JobSpec, metrics: Mapping[str, Mapping[str, object]]) -> tuple[str, str] | None:
    """The source and the metric that a run is judged by: the one that selects, or else the first."""
    return spec.eval.selecting or next(((source, name) for source, named in metrics.items() for name in named), None)


def _reading(spec: JobSpec, own: list[str], first: EvalEvent, event: EvalEvent, total_steps: int) -> Reading:
    def change(names: list[str]) -> float:
        losses = [[one.sources[name].loss if name in one.sources else None for name in names] for one in (first, event)]
        before, after = np.array(losses, float).sum(axis=1)
        return float(after / max(before, 1e-12) - 1)

    budget, replay = spec.mix.forgetting_budget, [one.name for one in spec.sources if one.replay]
    forgot = budget is not None and not all(change([name]) <= budget for name in replay)
    drifted = (event.drift or 0) > (spec.self_replay or SelfReplaySpec()).max_drift
    lead = leading(spec, {name: event.sources[name].metrics for name in own if name in event.sources})
    metric = event.sources[lead[0]].metrics.get(lead[1]) if lead and lead[0] in event.sources else None
    return Reading(event.step, event.step / total_steps, change(own), metric, not (forgot or drifted))
