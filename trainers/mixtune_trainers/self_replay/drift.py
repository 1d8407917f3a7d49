"""How many of the held-out own answers have changed. Pure."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

_CHANGED = math.log(4)
"""Rounding alone turns a near tie, so less than this is no change."""
_LEAST_PROBABILITY = 1e-9


def change(base: ArrayLike, now: ArrayLike) -> float:
    """Of one answer: the most log-odds that a token gained on the answer's own, among those that now beat it.

    Both have a row for each token of the answer: its log-probability, and then those of its alternatives. The
    answer's probability alone would not do, since one that only halves is often beaten.
    """
    before, after = _log_odds(base), _log_odds(now)
    return float(np.nan_to_num(np.where(after <= 0, 0, after - before).max(), nan=math.inf))


def drift_of(changes: Sequence[float]) -> float:
    """The share of answers that changed. A mean over tokens would hide them."""
    return sum(one >= _CHANGED for one in changes) / max(len(changes), 1)


def _log_odds(log_probs: ArrayLike) -> NDArray[np.float64]:
    """Against the first of each row. All tokens that the row lacks count as one more."""
    known = np.asarray(log_probs, np.float64)
    rest = np.log(np.maximum(1 - np.exp(known).sum(1), _LEAST_PROBABILITY))
    return np.column_stack([known[:, 1:], rest]) - known[:, :1]
