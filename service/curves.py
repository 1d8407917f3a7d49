"""A run's events as curves that are small enough to draw. Pure."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from mixtune.client.objects import Curve, Metrics
from mixtune.runs.events import EvalEvent, Event, StatusEvent, StepEvent

Point = tuple[int, float]


def metrics(events: Iterable[Event], last_seq: int, points: int) -> Metrics:
    steps, evaluations = standing(events)
    curves: dict[str, list[Point]] = defaultdict(list)
    sources: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    delivered: dict[str, int] = defaultdict(int)
    total = 0

    def add(to: dict[str, list[Point]], step: int, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                to[name].append((step, value))

    for event in steps:
        speed = event.tokens / event.seconds if event.seconds else None
        add(curves, event.step, loss=event.loss, grad_norm=event.grad_norm, learning_rate=event.learning_rate)
        add(curves, event.step, tokens_per_second=speed, peak_memory_bytes=event.peak_memory_bytes)
        total += event.loss_tokens
        for name, source in event.sources.items():
            delivered[name] += source.loss_tokens
            share = delivered[name] / total if total else None
            add(sources[name], event.step, loss=source.loss, weight=source.weight, share=share)
    for evaluation in evaluations:
        for name, held_out in evaluation.sources.items():
            add(sources[name], evaluation.step, eval_loss=held_out.loss)
    return Metrics(
        last_seq=last_seq,
        curves={name: thinned(curve, points) for name, curve in curves.items()},
        sources={source: {name: thinned(c, points) for name, c in own.items()} for source, own in sources.items()},
    )


def standing(events: Iterable[Event]) -> tuple[list[StepEvent], list[EvalEvent]]:
    """The steps and evaluations that count, in order: a restart takes back what came after its checkpoint."""
    steps: dict[int, StepEvent] = {}
    evaluations: dict[int, EvalEvent] = {}
    for event in events:
        if isinstance(event, StepEvent):
            steps[event.step] = event
        elif isinstance(event, EvalEvent):
            evaluations[event.step] = event
        elif isinstance(event, StatusEvent) and event.status == "running" and event.step is not None:
            steps = {step: kept for step, kept in steps.items() if step <= event.step}
            evaluations = {step: kept for step, kept in evaluations.items() if step <= event.step}
    return [steps[step] for step in sorted(steps)], [evaluations[step] for step in sorted(evaluations)]


def thinned(curve: Sequence[Point], points: int) -> Curve:
    """At most `points` (4 or more) points. Averaging or sampling would hide the spikes that people look for."""
    if len(curve) > points:
        stretches = (points - 2) // 2
        edges = [len(curve) * index // stretches for index in range(stretches + 1)]
        extremes = (
            pick(curve[start:stop], key=lambda point: point[1])
            for start, stop in itertools.pairwise(edges)
            for pick in (min, max)
        )
        curve = sorted({curve[0], *extremes, curve[-1]})
    return Curve(steps=[step for step, _ in curve], values=[value for _, value in curve])
