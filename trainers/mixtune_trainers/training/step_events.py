"""Turns what each rank saw in a step into the step's events."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mixtune.runs.events import NoticeEvent, SourceStep, StepEvent
from mixtune_data.batch import BatchInfo, Example
from mixtune_trainers.engine.engine import StepResult
from mixtune_trainers.objectives.base import Objective
from mixtune_trainers.training.metrics import Totals, Values
from mixtune_trainers.training.state import finite, mean_loss

_ROWS_NAMED = 8


@dataclass(frozen=True)
class RankTally:
    data_rank: int
    totals: dict[str, Totals]
    """By source."""
    bad_rows: list[str]
    """The rows whose loss is not finite."""
    rows: list[str]
    """All rows, if the step was skipped."""
    data_seconds: float
    peak_memory_bytes: int
    stop: bool
    """The driver asks to save and stop."""
    overdue: bool
    """It is long since the last checkpoint."""

    @classmethod
    def of(cls, measured: Mapping[Example, Values], *, skipped: bool, **facts: Any) -> "RankTally":
        by_source: dict[str, list[Values]] = {}
        for example, values in measured.items():
            by_source.setdefault(example.source, []).append(values)
        return cls(
            totals={name: Totals.of(values) for name, values in by_source.items()},
            bad_rows=[example.origin for example, values in measured.items() if not math.isfinite(values["loss"])],
            rows=[example.origin for example in measured] if skipped else [],
            **facts,
        )


def step_event(
    info: BatchInfo,
    objectives: Mapping[str, Objective],
    tallies: Sequence[RankTally],
    rate: float,
    peak_rate: float,
    result: StepResult,
    seconds: float,
) -> StepEvent:
    # Workers that share a sequence report the same examples.
    distinct = {tally.data_rank: tally for tally in tallies}.values()
    sources = {}
    for name, counts in info.sources.items():
        totals = Totals.joined(tally.totals[name] for tally in distinct if name in tally.totals)
        sources[name] = SourceStep(
            examples=counts.examples,
            tokens=counts.tokens,
            loss_tokens=counts.loss_tokens,
            loss=totals.loss(objectives[name], counts),
            weight=info.weights.get(name, 0),
            objective=objectives[name].name,
            metrics=totals.metrics(),
        )
    return StepEvent(
        step=info.step,
        loss=mean_loss(list(sources.values())),
        skipped=result.skipped,
        grad_norm=finite(result.grad_norm),
        learning_rate=rate,
        peak_learning_rate=peak_rate,
        seconds=seconds,
        tokens=info.total.tokens,
        loss_tokens=info.total.loss_tokens,
        batch_digest=info.digest,
        sources=sources,
        progress=info.progress,
        epochs=info.epochs,
        data_seconds=max(tally.data_seconds for tally in tallies),
        peak_memory_bytes=max(tally.peak_memory_bytes for tally in tallies),
    )


def skip_notice(step: int, tallies: Sequence[RankTally]) -> NoticeEvent:
    bad = sorted({row for tally in tallies for row in tally.bad_rows})
    rows = bad or sorted({row for tally in tallies for row in tally.rows})
    named = ", ".join(rows[:_ROWS_NAMED]) + (f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else "")
    cause = f"the loss is not finite on {named}" if bad else f"a gradient is not finite. Its rows are {named}"
    return NoticeEvent(message=f"Step {step} was skipped by all workers: {cause}.", step=step)


def bad_steps_advice(count: int, precision: str) -> str:
    wider = " or set compute.precision to bf16 or fp32," if precision == "fp16" else ""
    return (
        f"The loss or a gradient was not finite in {count} step{'s' * (count > 1)} in a row. "
        f"Lower train.learning_rate,{wider} or look at the rows that the notices name."
    )
