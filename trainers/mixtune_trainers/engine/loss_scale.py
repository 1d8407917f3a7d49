"""The factor that keeps small fp16 gradients from rounding to zero."""

from dataclasses import dataclass

GROW_AFTER_STEPS = 1000


@dataclass(frozen=True)
class LossScale:
    value: float = 2.0**16
    good_steps: int = 0
    """Steps since the value last changed."""

    def after_good_step(self) -> "LossScale":
        if self.good_steps + 1 >= GROW_AFTER_STEPS:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.good_steps + 1)

    def attempts(self) -> list["LossScale"]:
        """This scale, then the lower ones at which a step that overflowed is computed again, down to 1."""
        scales, divisor = [self], 2
        while scales[-1].value > 1:
            scales.append(LossScale(max(scales[-1].value / divisor, 1.0)))
            divisor *= 2  # Each attempt costs a step, so a hopeless batch must reach 1 soon.
        return scales
