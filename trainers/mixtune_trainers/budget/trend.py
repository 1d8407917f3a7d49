"""How far a source's loss has risen and how fast it is rising, from noisy probes: a Kalman filter of two numbers.

Its clock is *exposure*, the sum over steps of the squared learning rate, since Adam moves the weights by the rate and
loss near a minimum grows with the square of the move. So what is learned at one rate still holds at another.
"""

import math
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

_WOBBLE = 0.1
"""How much of the true rise comes and goes from one probe to the next."""
_SMALLEST_RISE = 0.05


class Trend(BaseModel):
    """Rises are in budgets here: 1 is the whole of it."""

    model_config = ConfigDict(frozen=True)

    exposure: float
    rise: float
    slope: float
    """Rise for each unit of exposure."""
    covariance: list[list[float]]

    @classmethod
    def first(cls, exposure: float, rise: float, noise: float) -> Self:
        line = np.array([1, 1 / exposure])
        covariance = np.outer(line, line) * noise**2
        return cls(exposure=exposure, rise=rise, slope=rise / exposure, covariance=covariance.tolist())

    def after(self, exposure: float, rise: float, noise: float, ageing: float) -> Self:
        """`ageing`, from 0 to 1, is the part of the run so far that is new; the slope may have changed by as much."""
        size = max(abs(self.rise), _SMALLEST_RISE)
        advance = np.array([[1, exposure - self.exposure], [0, 1]])
        drift = np.diag([(_WOBBLE * size) ** 2, ageing * (size / self.exposure) ** 2])
        expected = advance @ [self.rise, self.slope]
        covariance = advance @ (self.covariance + drift) @ advance.T
        gain = covariance[0] / (covariance[0, 0] + noise**2)
        level, slope = expected + gain * (rise - expected[0])
        covariance -= np.outer(gain, covariance[0])
        return type(self)(exposure=exposure, rise=level, slope=slope, covariance=covariance.tolist())

    @property
    def slopes(self) -> tuple[float, float]:
        """A hopeful and a fearful one, a standard error apart. A loss that is falling counts as level."""
        doubt = math.sqrt(max(self.covariance[1][1], 0)) / 2
        return max(self.slope - doubt, 0), max(self.slope + doubt, 0)
