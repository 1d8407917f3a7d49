"""The run from its first step to its last, as the report's two charts."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from mixtune.runs.events import EvalEvent, Event, MixEvent, StepEvent
from mixtune.runs.summary import Summary
from mixtune_trainers.report.rows import relative
from mixtune_trainers.report.svg import COLOURS, Dot, Series, chart

_MOST_POINTS, _STEPS_IN_A_DOT = 100, 4


@dataclass
class RunHistory:
    """By step. A step that was redone counts as it was done last."""

    asked: dict[int, dict[str, float]] = field(default_factory=dict)
    delivered: dict[int, dict[str, int]] = field(default_factory=dict)
    evaluations: dict[int, EvalEvent] = field(default_factory=dict)
    factors: dict[int, float] = field(default_factory=dict)

    @classmethod
    def of(cls, events: Iterable[Event], last_step: int, unit: str) -> "RunHistory":
        history = cls()
        for event in events:
            match event:
                case StepEvent() if event.step <= last_step:
                    history.delivered[event.step] = {name: getattr(s, unit) for name, s in event.sources.items()}
                case EvalEvent() if event.step <= last_step:
                    history.evaluations[event.step] = event
                case MixEvent():
                    history.asked[event.step] = event.weights
                    if event.measured_step is not None:
                        history.factors[event.measured_step + 1] = event.learning_rate_factor
        return history

    def change(self, step: int, names: Sequence[str]) -> float | None:
        """Of the held-out loss over these sources together."""

        def total(at: int) -> float | None:
            results = [self.evaluations[at].sources[name] for name in names]
            losses = [result.loss * result.loss_tokens for result in results if result.loss is not None]
            return sum(losses) if len(losses) == len(results) else None

        return relative(total(0), total(step))


def trade_chart(history: RunHistory, summary: Summary) -> str | None:
    """Learned against forgotten at each evaluation. None unless both were measured."""
    measured = {name: source.role for name, source in summary.sources.items() if source.eval_rows}
    clients = [name for name, role in measured.items() if role == "client"]
    if not clients or len(clients) == len(measured):
        return None
    series = []
    for name in (name for name in measured if name not in clients):
        points = []
        for step in sorted(history.evaluations):
            forgotten, change = history.change(step, [name]), history.change(step, clients)
            if forgotten is not None and change is not None:
                delivered = step == summary.selected_step
                points.append(Dot(forgotten, -change, f"step {step:,}, delivered" * delivered, delivered))
        series.append(Series(name, _colour(summary, name), points))
    limit = summary.forgetting_budget.limit if summary.forgetting_budget else None
    return chart(series, "Forgotten: rise of held-out loss", "Learned: fall of held-out loss", budget=limit)


def mix_chart(history: RunHistory, summary: Summary) -> str | None:
    """None for a run that trained one source at its scheduled rate."""
    trained = [name for name, source in summary.sources.items() if source.realized_share or source.requested_share]
    if len(trained) < 2 and not history.factors:
        return None
    steps = sorted(history.delivered)
    size = max(math.ceil(len(steps) / _MOST_POINTS), _STEPS_IN_A_DOT)
    groups = [steps[start : start + size] for start in range(0, len(steps), size)]
    series = []
    for name in trained if len(trained) > 1 else ():
        asked = {step: weights.get(name, 0) for step, weights in history.asked.items()}
        dots = [Dot(fmean(group) - 0.5, _share(history, group, name)) for group in groups]
        series.append(Series(f"{name}, asked", _colour(summary, name), _stairs(asked, summary.steps), dots=False))
        series.append(Series(f"{name}, delivered", _colour(summary, name), dots, line=False))
    if history.factors:
        factors = _stairs({1: 1.0, **history.factors}, summary.steps)
        series.append(Series("learning rate, as a part of its schedule", "#222", factors, dots=False))
    return chart(series, "Step", "Share", x_is_steps=True)


def _share(history: RunHistory, steps: Sequence[int], name: str) -> float:
    amounts = [history.delivered[step] for step in steps]
    return sum(step.get(name, 0) for step in amounts) / sum(sum(step.values()) for step in amounts)


def _stairs(values: dict[int, float], last_step: int) -> list[Dot]:
    """Each value holds from the start of its step until the next one's."""
    starts = [*sorted(step for step in values if step <= last_step), last_step + 1]
    return [Dot(edge - 1, values[span[0]]) for span in itertools.pairwise(starts) for edge in span]


def _colour(summary: Summary, name: str) -> str:
    return COLOURS[list(summary.sources).index(name) % len(COLOURS)]
