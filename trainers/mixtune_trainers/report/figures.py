"""Held-out loss before and after, row by row, and how sure a change is. Pure but for `read_rows`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mixtune.runs.folder import RunFolder
from mixtune_data.batch import Example
from mixtune_trainers.budget.probes import rows_of

LEAST_ROWS_FOR_INTERVAL = 5
_RESAMPLES = 2000


@dataclass(frozen=True)
class Row:
    """One held-out row. The losses are sums over its targets, and NaN where they were not finite."""

    example: Example
    """Its first."""
    loss_tokens: int
    before: float
    after: float

    @property
    def gain(self) -> float:
        """For each target."""
        return (self.before - self.after) / self.loss_tokens


def read_rows(folder: RunFolder, judging: Mapping[str, Sequence[Example]], step: int) -> dict[str, list[Row]]:
    """Nothing if that step was not evaluated."""
    if not folder.row_losses(step).exists():
        return {}
    before, after = (json.loads(folder.row_losses(at).read_bytes()) for at in (0, step))
    rows = {}
    for name, examples in judging.items():
        first, last = np.array(before[name], float), np.array(after[name], float)
        rows[name] = [
            Row(examples[row[0]], sum(examples[i].loss_tokens for i in row), first[row].sum(), last[row].sum())
            for row in rows_of(examples)
        ]
    return rows


def change_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """95% of the relative change of the summed loss, by a bootstrap that draws each row with both its losses."""
    pairs = np.array([before, after], float)
    if len(before) < LEAST_ROWS_FOR_INTERVAL or not np.isfinite(pairs).all():
        return None
    random = np.random.default_rng(0)
    sums = np.array([pairs[:, random.integers(len(before), size=len(before))].sum(axis=1) for _ in range(_RESAMPLES)])
    low, high = np.quantile(sums[:, 1] / np.maximum(sums[:, 0], 1e-12) - 1, [0.025, 0.975])
    return float(low), float(high)


def relative(before: float | None, after: float | None) -> float | None:
    return after / before - 1 if before and after is not None else None
