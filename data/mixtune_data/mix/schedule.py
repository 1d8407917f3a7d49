"""The weights at each point of a run, and how far a run has come."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mixtune.spec import JobSpec, TrainSpec
from mixtune_data.batch import Counts, Limit

DEFAULT_REPLAY_SHARE = 0.1

WeightChanges = Sequence[tuple[int, Mapping[str, float]]]
"""Weights that are decided during the run, each with its first step, in order."""
WEIGHT_DELAY_STEPS = 4
"""Weights that are decided after step N apply from step N + this, which no batch made ahead has yet looked at."""


@dataclass(frozen=True)
class Phase:
    at: float
    weights: dict[str, float]
    """Of every source; they sum to 1."""


def phases(spec: JobSpec, sizes: Mapping[str, Counts]) -> list[Phase]:
    names = [source.name for source in spec.sources]
    later = [
        Phase(phase.at, _normalised({name: phase.weights.get(name, 0.0) for name in names}))
        for phase in spec.mix.schedule
    ]
    return later if later and later[0].at == 0 else [Phase(0.0, _starting_weights(spec, sizes)), *later]


def weights_at(schedule: list[Phase], progress: float) -> dict[str, float]:
    return next(phase.weights for phase in reversed(schedule) if phase.at <= progress + 1e-12)


def watched_sources(spec: JobSpec) -> set[str]:
    """The names of those that are evaluated and never trained."""
    replaced = bool(spec.mix.schedule) and spec.mix.schedule[0].at == 0
    scheduled = {name for phase in spec.mix.schedule for name, weight in phase.weights.items() if weight}
    return {source.name for source in spec.sources if replaced or source.weight == 0} - scheduled


def _starting_weights(spec: JobSpec, sizes: Mapping[str, Counts]) -> dict[str, float]:
    """Sources without a weight count by size. Beside any such, only replay has weights, which are its shares."""
    weights = {source.name: source.weight or 0.0 for source in spec.sources}
    replay_share = math.fsum(weights.values()) or DEFAULT_REPLAY_SHARE
    for replay, share in ((False, 1 - replay_share), (True, replay_share)):
        group = [source.name for source in spec.sources if source.replay == replay and source.weight is None]
        by_size = _normalised({name: max(sizes[name].in_unit(spec.mix.unit), 1) for name in group})
        weights |= {name: share * part for name, part in by_size.items()}
    return _normalised(weights)


def _normalised(weights: Mapping[str, float]) -> dict[str, float]:
    total = math.fsum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


@dataclass(frozen=True)
class Limits:
    """The first that is reached ends the run. One that is not given is infinite."""

    steps: float
    tokens: float
    epochs: float

    @staticmethod
    def of(train: TrainSpec) -> "Limits":
        unlimited = train.steps is None and train.tokens is None
        return Limits(train.steps or math.inf, train.tokens or math.inf, train.epochs or (1 if unlimited else math.inf))

    def progress(self, steps: float, tokens: float, epochs: float) -> float:
        return min(max(steps / self.steps, tokens / self.tokens, epochs / self.epochs), 1.0)

    def reached(self, steps: int, tokens: int, epochs: float) -> Limit | None:
        if epochs >= self.epochs:
            return "epochs"
        if steps >= self.steps:
            return "steps"
        return "tokens" if tokens >= self.tokens else None
