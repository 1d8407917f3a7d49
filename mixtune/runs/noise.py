"""Whether one model's lead over another, on the same held-out rows, could be chance."""

import math

import numpy as np
from numpy.typing import NDArray

_LEAST_ROWS = 3


def is_noise(advantages: NDArray[np.float64]) -> bool | None:
    """By a paired t-test at 95%, on each row's advantage. None if they cannot tell."""
    from scipy.special import stdtrit

    if (rows := len(advantages)) < _LEAST_ROWS or not np.isfinite(advantages).all():
        return None
    return bool(advantages.mean() <= stdtrit(rows - 1, 0.975) * advantages.std(ddof=1) / math.sqrt(rows))
