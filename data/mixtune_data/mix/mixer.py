"""Decides which source gives the next example, so that each gets its share at every moment, not only on average.

A source's credit is what it is owed minus what it has delivered. Among the sources that are not ahead, the next is
the one whose example would be paid off soonest (earliest eligible virtual deadline). That keeps every source within
one longest example of its share; taking the source furthest behind does not, from three sources on.
"""

from collections.abc import Callable, Mapping
from fractions import Fraction

WHOLE = 10**18
"""Weights are whole parts of this and credits are in its units, so no rounding error can build up."""


class Mixer:
    def __init__(self, credits: Mapping[str, int]) -> None:
        """`credits` has every source: 0 at the start, and afterwards what `self.credits` held."""
        self.credits = dict(credits)
        self.parts: dict[str, int] = {}
        """The weights above 0, as parts of `WHOLE`."""

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Credits carry over. A source that is no longer trained hands its own to the others."""
        shares = _apportion(WHOLE, {name: Fraction(str(weights.get(name, 0))) for name in self.credits})
        self.parts = {name: part for name, part in shares.items() if part}
        if spare := sum(credit for name, credit in self.credits.items() if name not in self.parts):
            handed = _apportion(spare, {name: Fraction(part) for name, part in self.parts.items()})
        else:
            handed = dict.fromkeys(self.parts, 0)
        self.credits = {name: credit + handed[name] if name in handed else 0 for name, credit in self.credits.items()}

    def choose(self, next_size: Callable[[str], int]) -> str:
        """The source to take from. Credits sum to 0, so there is always one that is not ahead."""
        eligible = [name for name in self.parts if self.credits[name] >= 0]
        if len(eligible) == 1:
            return eligible[0]
        return min(
            eligible, key=lambda name: (next_size(name) * WHOLE - self.credits[name]) * WHOLE // self.parts[name]
        )

    def deliver(self, source: str, size: int) -> None:
        for name, part in self.parts.items():
            self.credits[name] += part * size
        self.credits[source] -= WHOLE * size


def _apportion(amount: int, weights: Mapping[str, Fraction]) -> dict[str, int]:
    """Whole numbers in the weights' proportion that sum to `amount` exactly."""
    total = sum(weights.values())
    parts = {name: int(amount * weight / total) for name, weight in weights.items()}
    parts[max(weights, key=weights.__getitem__)] += amount - sum(parts.values())
    return parts
