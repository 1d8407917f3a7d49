"""A figure over rows, and how sure it is.

A figure is a function of how often each row counts. So one bootstrap serves means, macro F1 and corpus chrF alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float64]
Interval = tuple[float, float]

LEAST_ROWS_FOR_INTERVAL = 5
_RESAMPLES = 2000
_Z_95 = 1.96


@dataclass(frozen=True)
class Case:
    """One row with one model's answer."""

    prompt: str
    reference: str
    answer: str


class Figure(ABC):
    rows: int

    @abstractmethod
    def weighted(self, weights: Weights) -> float: ...

    @property
    def value(self) -> float:
        return self.weighted(np.ones(self.rows))


class Mean(Figure):
    def __init__(self, values: Iterable[float]) -> None:
        self.values = np.fromiter(values, np.float64)
        self.rows = len(self.values)

    def weighted(self, weights: Weights) -> float:
        return float((weights * self.values).sum() / weights.sum())


def is_share(figure: Figure) -> TypeGuard[Mean]:
    """Each row is right or wrong."""
    return isinstance(figure, Mean) and bool(np.isin(figure.values, (0, 1)).all())


def interval(figure: Figure) -> Interval | None:
    if is_share(figure):
        return _wilson(figure.value, figure.rows)
    return _with_width(bootstrap(figure.rows, figure.weighted))


def paired_interval(before: Figure, after: Figure) -> Interval | None:
    """Of `after - before`, on the same rows."""
    if is_share(before) and is_share(after) and before.rows >= LEAST_ROWS_FOR_INTERVAL:
        return _bonett_price(after.values - before.values)
    ends = bootstrap(before.rows, lambda weights: after.weighted(weights) - before.weighted(weights))
    return ends if ends == (0, 0) else _with_width(ends)


def _with_width(ends: Interval | None) -> Interval | None:
    """Where all rows agree, a bootstrap would claim certainty."""
    return ends if ends and ends[0] < ends[1] else None


def _wilson(share: float, rows: int) -> Interval:
    from scipy.stats import binomtest  # Slow to import, and a worker needs none of it.

    low, high = binomtest(round(share * rows), rows).proportion_ci(method="wilson")
    return float(low), float(high)


def _bonett_price(changes: NDArray[np.float64]) -> Interval:
    """The normal interval, after one row that turned right and one that turned wrong are added."""
    padded = np.append(changes, (1, -1))
    middle, margin = float(padded.mean()), _Z_95 * float(padded.std()) / len(padded) ** 0.5
    return max(middle - margin, -1.0), min(middle + margin, 1.0)


def bootstrap(rows: int, statistic: Callable[[Weights], float]) -> Interval | None:
    """The 95% percentile interval. None for very few rows, or where the statistic is not finite."""
    if rows < LEAST_ROWS_FOR_INTERVAL or not np.isfinite(statistic(np.ones(rows))):
        return None
    random = np.random.default_rng(0)
    draws = (np.bincount(random.integers(rows, size=rows), minlength=rows) for _ in range(_RESAMPLES))
    low, high = np.quantile([statistic(counts.astype(np.float64)) for counts in draws], [0.025, 0.975])
    return float(low), float(high)
