"""Named values of single examples, and a source's figures from them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mixtune_data.batch import Counts
from mixtune_trainers.objectives.base import Objective, Scored
from mixtune_trainers.training.state import finite

Values = dict[str, float]
"""`loss`, and whatever metrics an example has."""


def measure(objective: Objective, scored: Scored) -> Values:
    return {"loss": float(objective.loss(scored)), **objective.metrics(scored)}


@dataclass
class Totals:
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, examples: Iterable[Values]) -> "Totals":
        return cls.joined(cls(values, dict.fromkeys(values, 1)) for values in examples)

    @classmethod
    def joined(cls, parts: Iterable["Totals"]) -> "Totals":
        whole = cls()
        for part in parts:
            for name, value in part.sums.items():
                whole.sums[name] = whole.sums.get(name, 0.0) + value
                whole.counts[name] = whole.counts.get(name, 0) + part.counts[name]
        return whole

    def loss(self, objective: Objective, counts: Counts) -> float | None:
        size = objective.size(counts)
        return finite(self.sums["loss"] / size) if size else None

    def metrics(self) -> dict[str, float | None]:
        return {name: finite(total / self.counts[name]) for name, total in sorted(self.sums.items()) if name != "loss"}
