"""When no checkpoint is inside the forgetting budget and `max_drift`: how much of the closest one's change is."""

from collections.abc import Callable

_TRIALS = 4


def largest_share(move: Callable[[float], object], is_inside: Callable[[], bool]) -> float | None:
    """Starts from the base model, and leaves the model at the share that it returns. None if even the least is outside.

    `move` takes the weights that part of the way from where they are to the checkpoint's, or away from it if negative.
    So no copy of the base has to be kept.
    """
    inside, outside, at = 0.0, 1.0, 0.0
    for _ in range(_TRIALS):
        share = (inside + outside) / 2
        move((share - at) / (1 - at))
        at = share
        inside, outside = (share, outside) if is_inside() else (inside, share)
    if inside and inside != at:
        move((inside - at) / (1 - at))
    return inside or None
