"""Held-out rows before and after, and how sure a change is."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Metric
from mixtune_data.batch import Example
from mixtune_trainers.budget.probes import rows_of
from mixtune_trainers.training.state import finite

LEAST_ROWS_FOR_INTERVAL = 5
_RESAMPLES = 2000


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
        pairs = np.array([row.metrics[name] for row in rows if name in row.metrics]).T
        before, after = (finite(float(mean)) for mean in pairs.mean(axis=1))
        interval = _interval(pairs, lambda first, last: last - first)
        metrics[name] = Metric(before=before, after=after, rows=pairs.shape[1], interval=interval)
    return metrics


def change_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """Of the relative change of the summed loss."""
    return _interval(np.array([before, after], float), lambda first, last: last / np.maximum(first, 1e-12) - 1)


def _interval(pairs: NDArray[Any], change: Callable[[Any, Any], Any]) -> tuple[float, float] | None:
    """95% of the change of the mean, by a bootstrap that draws each row with both its values. pairs: [2, rows]."""
    rows = pairs.shape[1]
    if rows < LEAST_ROWS_FOR_INTERVAL or not np.isfinite(pairs).all():
        return None
    random = np.random.default_rng(0)
    means = np.array([pairs[:, random.integers(rows, size=rows)].mean(axis=1) for _ in range(_RESAMPLES)])
    low, high = np.quantile(change(*means.T), [0.025, 0.975])
    return float(low), float(high)


def relative(before: float | None, after: float | None) -> float | None:
    return after / before - 1 if before and after is not None else None
