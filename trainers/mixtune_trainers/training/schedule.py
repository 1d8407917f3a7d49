"""What happens at which step: the learning rate, and when an interval is due. Both follow the run's progress."""

import math

from mixtune.spec import JobSpec

# Progress is a quotient of counts, and 3/5 over 0.2 must count as 3.
_ROUNDING = 1e-9


def learning_rate(spec: JobSpec, step: int, progress_before: float, progress: float, total_steps: int) -> float:
    """Warm-up counts the step itself and decay does not, so neither the first nor the last step is wasted on rate 0."""
    train, peak = spec.train, spec.learning_rate
    if isinstance(train.warmup, int):
        warming, warm_share = step / train.warmup if train.warmup else math.inf, train.warmup / max(total_steps, 1)
    else:
        warming, warm_share = progress / train.warmup, train.warmup
    if warming <= 1:
        return peak * warming
    if train.schedule == "constant" or warm_share >= 1:
        return peak
    decayed = min(1.0, max(0.0, (progress_before - warm_share) / (1 - warm_share)))
    height = 1 - decayed if train.schedule == "linear" else (1 + math.cos(math.pi * decayed)) / 2
    return train.min_learning_rate + (peak - train.min_learning_rate) * height


def is_due(every: int | float | str, step: int, progress: tuple[float, float], epochs: tuple[float, float]) -> bool:
    """Whether `step`, which moved progress and epochs from the first value to the second, ends an interval."""
    if isinstance(every, int):
        return step % every == 0
    (before, after), length = (epochs, 1.0) if isinstance(every, str) else (progress, every)
    return math.floor(after / length + _ROUNDING) > math.floor(before / length + _ROUNDING)
