"""Turns what each rank saw in a step into the step's events."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mixtune.runs.events import NoticeEvent, SourceStep, StepEvent
from mixtune_data.batch import BatchInfo, Example
from mixtune_trainers.training.state import finite

_ROWS_NAMED = 8


@dataclass(frozen=True)
class RankTally:
    data_rank: int
    losses: dict[str, float]
    """Summed, by source."""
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


def sum_by_source(examples: Sequence[Example], losses: Sequence[float]) -> dict[str, float]:
    sums: dict[str, float] = {}
    for example, loss in zip(examples, losses, strict=True):
        sums[example.source] = sums.get(example.source, 0.0) + loss
    return sums


def non_finite_rows(examples: Sequence[Example], losses: Sequence[float]) -> list[str]:
    return [example.origin for example, loss in zip(examples, losses, strict=True) if not math.isfinite(loss)]


def step_event(info: BatchInfo, tallies: Sequence[RankTally], rate: float, norm: float, seconds: float) -> StepEvent:
    # Workers that share a sequence report the same examples.
    distinct = {tally.data_rank: tally for tally in tallies}.values()
    sums = {name: sum(tally.losses.get(name, 0.0) for tally in distinct) for name in info.sources}
    sources = {
        name: SourceStep(
            examples=counts.examples,
            tokens=counts.tokens,
            loss_tokens=counts.loss_tokens,
            loss=finite(sums[name] / counts.loss_tokens) if counts.loss_tokens else None,
            weight=info.weights.get(name, 0),
        )
        for name, counts in info.sources.items()
    }
    return StepEvent(
        step=info.step,
        loss=finite(sum(sums.values()) / info.total.loss_tokens),
        grad_norm=finite(norm),
        learning_rate=rate,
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
