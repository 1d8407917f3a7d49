"""What every tracker is sent for a run's events, and what its module provides to take that."""

import math
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from pydantic import BaseModel, Field

from mixtune.runs.events import EvalEvent, Event, StatusEvent, StepEvent
from mixtune.runs.folder import RunFolder

Ending = Literal["succeeded", "failed", "stopped"]


class TrackerPosition(BaseModel):
    """`trackers/<name>.json`: which of a tracker's runs is ours, and how much of it has been sent."""

    format_version: int = 1
    run_id: str = Field(default_factory=lambda: secrets.token_hex(8))
    seq: int = 0
    step: int = 0
    eval_step: int = -1
    ending: Ending | None = None
    """Set while the event at `seq` is a driver's last."""


@dataclass(frozen=True)
class MetricPoint:
    step: int
    time: float
    values: dict[str, float]


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same for every driver of this run."""
    name: str
    folder: RunFolder
    settings: dict[str, Any]
    """By keys such as `train.steps`."""


class Sink(Protocol):
    """Making one opens the tracker's run, or goes on with it. Any call may fail, and is then repeated."""

    def __init__(self, run: TrackedRun) -> None: ...

    def write(self, points: Sequence[MetricPoint]) -> None: ...

    def close(self, ending: Ending) -> None: ...


def source_labels(names: Sequence[str]) -> dict[str, str]:
    """Each source's name as a part of a metric's name, in the characters that all trackers take."""
    labels: dict[str, str] = {}
    for name in names:
        label = re.sub(r"[^\w-]+", "_", name)
        while label in labels.values():
            label += "_"
        labels[name] = label
    return labels


def advance(
    position: TrackerPosition, events: Iterable[Event], labels: Mapping[str, str]
) -> tuple[list[MetricPoint], TrackerPosition]:
    """Trackers cannot take a value back, so a step that is redone after a restart, on the same batch, is left out."""
    position, points = position.model_copy(), []
    for event in events:
        position.seq, position.ending = event.seq, None
        match event:
            case StepEvent() if event.step > position.step:
                position.step = event.step
                points.append(_point(event, _of_step(event, labels)))
            case EvalEvent() if event.step > position.eval_step:
                position.eval_step = event.step
                points.append(_point(event, _of_evaluation(event, labels)))
            case StatusEvent(status="succeeded" | "failed" | "stopped" as ending):
                position.ending = ending
    return points, position


def _of_step(event: StepEvent, labels: Mapping[str, str]) -> dict[str, float | None]:
    values = {
        "train/loss": event.loss,
        "train/grad_norm": event.grad_norm,
        "train/learning_rate": event.learning_rate,
        "train/epochs": event.epochs,
        "train/skipped": float(event.skipped),
        "speed/tokens_per_second": event.tokens / event.seconds if event.seconds else None,
        "speed/peak_memory_bytes": event.peak_memory_bytes,
    }
    for name, source in event.sources.items():
        label = labels.get(name, name)
        values[f"train/source_loss/{label}"] = source.loss
        values[f"mix/asked/{label}"] = source.weight
        values[f"mix/loss_tokens/{label}"] = source.loss_tokens
        values |= {f"train/{metric}/{label}": value for metric, value in source.metrics.items()}
    return values


def _of_evaluation(event: EvalEvent, labels: Mapping[str, str]) -> dict[str, float | None]:
    return {"eval/drift": event.drift} | {
        f"eval/{metric}/{labels.get(name, name)}": value
        for name, source in event.sources.items()
        for metric, value in {"loss": source.loss, **source.metrics}.items()
    }


def _point(event: StepEvent | EvalEvent, values: Mapping[str, float | None]) -> MetricPoint:
    finite = {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}
    return MetricPoint(event.step, event.time, finite)
