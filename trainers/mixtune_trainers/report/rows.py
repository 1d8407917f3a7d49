"""Held-out rows before and after, and how sure a change is."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Metric
from mixtune_data.batch import Example
from mixtune_trainers.budget.probes import rows_of
from mixtune_trainers.metrics.figure import Figure, Mean, bootstrap, paired_interval
from mixtune_trainers.training.state import finite


@dataclass(frozen=True)
class Row:
    """One held-out row. Its figures are NaN where they were not finite."""

    example: Example
    """Its first."""
    loss_tokens: int
    before: float
    after: float
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Before and after."""

    @property
    def size(self) -> int:
        """What the losses are sums over: its targets, or its one comparison."""
        return 1 if self.example.branches else self.loss_tokens

    @property
    def gain(self) -> float:
        return (self.before - self.after) / self.size


def write_values(folder: RunFolder, step: int, values: Mapping[str, Sequence[Mapping[str, float]]]) -> None:
    """An example that has only a loss is stored as that number."""

    def stored(one: Mapping[str, float]) -> object:
        return finite(one["loss"]) if len(one) == 1 else {name: finite(value) for name, value in one.items()}

    folder.row_losses(step).write_bytes(
        json.dumps({name: [*map(stored, own)] for name, own in values.items()}).encode()
    )


def _read_values(folder: RunFolder, step: int) -> dict[str, list[dict[str, float]]]:
    def read(one: Any) -> dict[str, float]:
        named = one if isinstance(one, dict) else {"loss": one}
        return {name: math.nan if value is None else value for name, value in named.items()}

    return {name: [*map(read, own)] for name, own in json.loads(folder.row_losses(step).read_bytes()).items()}


def read_rows(folder: RunFolder, judging: Mapping[str, Sequence[Example]], step: int) -> dict[str, list[Row]]:
    """Nothing if that step was not evaluated."""
    if not folder.row_losses(step).exists():
        return {}
    before, after = _read_values(folder, 0), _read_values(folder, step)
    rows: dict[str, list[Row]] = {name: [] for name in judging}
    for name, examples in judging.items():
        for row in rows_of(examples):
            first, last = (sum(values[name][index]["loss"] for index in row) for values in (before, after))
            was, now = before[name][row[0]], after[name][row[0]]
            metrics = {metric: (was[metric], now[metric]) for metric in now if metric != "loss"}
            rows[name].append(Row(examples[row[0]], sum(examples[i].loss_tokens for i in row), first, last, metrics))
    return rows


def metrics_of(rows: Sequence[Row]) -> dict[str, Metric]:
    metrics = {}
    for name in dict.fromkeys(name for row in rows for name in row.metrics):
        before, after = zip(*(row.metrics[name] for row in rows if name in row.metrics), strict=True)
        metrics[name] = compared(Mean(before), Mean(after))
    return metrics


def compared(before: Figure, after: Figure) -> Metric:
    interval = paired_interval(before, after)
    return Metric(before=finite(before.value), after=finite(after.value), rows=after.rows, interval=interval)


def change_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """Of the relative change of the summed loss."""
    first, last = Mean(before), Mean(after)
    return bootstrap(first.rows, lambda weights: last.weighted(weights) / max(first.weighted(weights), 1e-12) - 1)


def relative(before: float | None, after: float | None) -> float | None:
    return after / before - 1 if before and after is not None else None
