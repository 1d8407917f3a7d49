"""A run's history as curves that are small enough to draw. Pure."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mixtune.client.objects import Curve, Metrics, Notice, Restart
from mixtune.runs.events import EvalEvent, Event, MixEvent, NoticeEvent, StatusEvent
from mixtune_service.history import METRIC, Column, History

_MOST_MARKS = 200
_FEWEST_RECENT_STEPS = 5


def metrics(history: History, points: int) -> Metrics:
    steps = history.standing_steps()
    at = steps["step"]
    run = {name: steps[name] for name in ("loss", "grad_norm", "learning_rate")}
    run["peak_memory_bytes"] = np.fmax.accumulate(steps["peak_memory_bytes"])  # a new process counts from nothing
    run["tokens_per_second"] = _ratio(steps["tokens"], steps["seconds"])
    amounts = {name: np.nan_to_num(steps[name, "amount"]) for name in history.sources}
    whole = np.sum(list(amounts.values()), axis=0)
    window = max(_FEWEST_RECENT_STEPS, len(at) // 100)
    evaluations = _standing_evaluations(history)
    sources = {}
    for name, amount in amounts.items():
        trained = {"loss": steps[name, "loss"], "weight": steps[name, "weight"]}
        trained["share"] = _ratio(amount.cumsum(), whole.cumsum())
        trained["recent_share"] = _ratio(_trailing_sums(amount, window), _trailing_sums(whole, window))
        trained |= {key[1]: column for key, column in steps.items() if key[0] == name and key[1].startswith(METRIC)}
        sources[name] = _curves(at, trained, points) | _held_out_curves(name, evaluations, points)
    return Metrics(
        last_seq=history.last_seq,
        total_steps=next((event.total_steps for event in reversed(history.starts())), None),
        curves=_curves(at, run, points) | _drift_curve(evaluations, points),
        sources=sources,
        restarts=_restarts(history)[-_MOST_MARKS:],
        skipped_steps=[int(step) for step in at[steps["skipped"] == 1][-_MOST_MARKS:]],
        notices=_notices(history)[-_MOST_MARKS:],
    )


def thinned(steps: Column, values: Column, points: int) -> Curve:
    """At most `points` (4 or more) points. Averaging or sampling would hide the spikes that people look for."""
    kept: NDArray[np.intp] = np.arange(len(values))
    if len(values) > points:
        width = -(-len(values) // ((points - 2) // 2))
        stretches = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
        starts = kept[::width]
        kept = np.unique([0, *(starts + stretches.argmin(1)), *(starts + stretches.argmax(1)), kept[-1]])
    return Curve(steps=list(map(int, steps[kept].tolist())), values=values[kept].tolist())


def _curves(steps: Column, columns: dict[str, Column], points: int) -> dict[str, Curve]:
    known = {name: np.isfinite(values) for name, values in columns.items()}
    return {name: thinned(steps[where], columns[name][where], points) for name, where in known.items() if where.any()}


def _held_out_curves(source: str, evaluations: list[EvalEvent], points: int) -> dict[str, Curve]:
    results = {event.step: event.sources[source] for event in evaluations if source in event.sources}
    columns = {"eval_loss": np.array([result.loss for result in results.values()], float)}
    for name in dict.fromkeys(name for result in results.values() for name in result.metrics):
        columns[f"eval_{METRIC}{name}"] = np.array([result.metrics.get(name) for result in results.values()], float)
    return _curves(np.array(list(results), float), columns, points)


def _drift_curve(evaluations: list[EvalEvent], points: int) -> dict[str, Curve]:
    steps, drift = np.array([[event.step, event.drift] for event in evaluations], float).reshape(-1, 2).T
    return _curves(steps, {"drift": drift}, points)


def _ratio(above: Column, below: Column) -> Column:
    with np.errstate(all="ignore"):
        return above / below


def _trailing_sums(values: Column, window: int) -> Column:
    sums: Column = values.cumsum()
    return sums - np.concatenate([np.zeros(window), sums])[: len(sums)]


def _standing_evaluations(history: History) -> list[EvalEvent]:
    """A restart takes back what came after its checkpoint."""
    evaluations: dict[int, EvalEvent] = {}
    for event in history.others:
        if isinstance(event, EvalEvent):
            evaluations[event.step] = event
        elif isinstance(event, StatusEvent) and event.status == "running" and event.step is not None:
            evaluations = {step: kept for step, kept in evaluations.items() if step <= event.step}
    return [evaluations[step] for step in sorted(evaluations)]


def _news(history: History) -> Iterator[Event]:
    """Without the repeats by which a long restart shows that it is alive."""
    status = None
    for event in history.others:
        if isinstance(event, StatusEvent):
            if status == event.status == "restarting":
                continue
            status = event.status
        yield event


def _restarts(history: History) -> list[Restart]:
    restarts, reason, has_run = [], None, False
    for event in _news(history):
        if not isinstance(event, StatusEvent):
            continue
        if event.status in ("restarting", "failed", "stopped"):
            reason = event.reason or "The run had been stopped."
        elif event.status == "running" and event.step is not None:
            if has_run:
                restarts.append(Restart(step=event.step, reason=reason))
            reason, has_run = None, True
    return restarts


def _notices(history: History) -> list[Notice]:
    """A warning that a resumed run gives again is listed once."""
    notices, warned = [], set()
    for event in _news(history):
        match event:
            case NoticeEvent() if event.message not in warned:
                if event.level == "warning":
                    warned.add(event.message)
                notices.append(Notice(time=event.time, step=event.step, level=event.level, message=event.message))
            case MixEvent():
                notices.append(Notice(time=event.time, step=event.step, level="info", message=event.reason))
            case StatusEvent(status="restarting"):
                message = f"The workers restarted. {event.reason or ''}".strip()
                notices.append(Notice(time=event.time, step=event.step, level="warning", message=message))
    return notices
