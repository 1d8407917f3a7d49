"""The training loop's state, which goes into each checkpoint, and the decisions that follow from it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from mixtune.runs.events import SourceEval, SourceStep, StepEvent
from mixtune.runs.noise import is_noise
from mixtune.runs.summary import ScaledBack, SourceSummary
from mixtune.spec import JobSpec
from mixtune_data.batch import BatchInfo
from mixtune_data.mix.schedule import WeightChanges
from mixtune_trainers.answers.sample import Sample
from mixtune_trainers.budget.state import BudgetState
from mixtune_trainers.self_replay.state import SelfReplayState
from mixtune_trainers.sizing.layout import ReferenceKind

MOST_BAD_STEPS = 5
_MOST_GROUPS = 64
Limits = tuple[float | None, int | None, int | None]


def limits_of(spec: JobSpec) -> Limits:
    return spec.train.epochs, spec.train.steps, spec.train.tokens


class TrainerState(BaseModel):
    """As it is after `step`. Randomness needs no state: it is seeded from the step."""

    model_config = ConfigDict(frozen=True)

    step: int = 0
    position: dict[str, Any] | None = None
    """The data's cursors and credits."""
    epochs: float = 0
    tokens: int = 0
    seconds: float = 0
    peak_memory_bytes: int = 0
    sources: dict[str, SourceSummary] = Field(default_factory=dict)
    bad_steps: int = 0
    """Skipped in a row."""
    reference: ReferenceKind = "none"
    """It stays as it began: after step 0 it is too late to score ahead."""

    sample: Sample = Sample()
    losses_before: dict[str, float | None] = Field(default_factory=dict)
    losses: dict[str, float | None] = Field(default_factory=dict)
    """Held-out loss by source, if this very step was evaluated."""
    loss: float | None = None
    """Held-out loss over the trained non-replay sources, if this very step was evaluated and it is finite."""
    score: float | None = None
    """That loss, or the negative of the metric that selects. Lower wins."""
    best_score: float | None = None
    """Of the trained steps."""
    best_losses: list[float] = []
    """Under self-replay, the held-out losses behind `best_score`, summed over groups of rows."""
    ties_best: bool = False
    """This very step was evaluated, and those cannot tell it from the best."""
    score_to_beat: float | None = None
    evaluations_without_gain: int = 0

    budget: BudgetState | None = None
    self_replay: SelfReplayState | None = None
    """Set at step 0 or never: only the base model can give its own answers."""
    standing: tuple[float, float] | None = None
    """If this very step was evaluated under a budget or self-replay: how far over the budget it is, then its score."""
    excess_drift: float = 0
    """At the latest evaluation."""
    scaled_back: ScaledBack | None = None
    """Such a step was never trained, and no run goes on from it."""

    stop_reason: str | None = None
    """Set once the run has ended under `limits`."""
    limits: Limits = (None, None, None)

    def after_step(self, spec: JobSpec, info: BatchInfo, event: StepEvent) -> Self:
        delivered = {name: counts.in_unit(spec.mix.unit) for name, counts in info.delivered.items()}
        sources = {
            source.name: SourceSummary(
                requested_share=info.requested.get(source.name, 0),
                realized_share=delivered.get(source.name, 0) / sum(delivered.values()),
                passes=info.passes.get(source.name, 0),
                skipped=info.skipped.get(source.name, {}),
            )
            for source in spec.sources
        }
        changes = {
            "step": info.step,
            "position": info.position,
            "epochs": info.epochs,
            "tokens": self.tokens + info.total.tokens,
            "seconds": self.seconds + event.seconds,
            "peak_memory_bytes": event.peak_memory_bytes,
            "sources": sources,
            "bad_steps": self.bad_steps + 1 if event.skipped else 0,
            "losses": {},
            "loss": None,
            "score": None,
            "ties_best": False,
            "standing": None,
            "stop_reason": info.limit,
            "limits": limits_of(spec),
        }
        return self.model_copy(update=changes)

    def after_evaluation(self, spec: JobSpec, results: Mapping[str, SourceEval]) -> Self:
        losses = {name: result.loss for name, result in results.items()}
        score = loss = mean_loss([results[name] for name in judged_sources(spec) if name in results])
        if selecting := spec.eval.selecting:
            figure = results[selecting[0]].metrics.get(selecting[1])
            score = None if figure is None else -figure
        changes: dict[str, Any] = {"losses": losses, "loss": loss, "score": score}
        if self.step == 0:
            return self.model_copy(update={**changes, "losses_before": losses, "score_to_beat": score})
        if score is not None and (self.best_score is None or score < self.best_score):
            changes["best_score"] = score
        to_beat = self.score_to_beat
        bar = math.inf if to_beat is None else to_beat - abs(to_beat) * spec.eval.min_improvement
        if score is not None and score < bar:
            return self.model_copy(update={**changes, "score_to_beat": score, "evaluations_without_gain": 0})
        changes["evaluations_without_gain"] = without_gain = self.evaluations_without_gain + 1
        if spec.eval.patience and without_gain >= spec.eval.patience:
            changes["stop_reason"] = self.stop_reason or "patience"
        return self.model_copy(update=changes)

    def beside_best(self, row_losses: Sequence[float]) -> Self:
        """After an evaluation under self-replay, where the loss selects.

        Other answers go on coming back after the task is learned, so a loss that is lower by chance must not deliver
        an earlier step.
        """
        if self.score is None:
            return self
        losses = np.bincount(np.arange(len(row_losses)) % _MOST_GROUPS, row_losses)
        best = losses.tolist() if self.is_best else self.best_losses
        ties = len(best) == len(losses) and is_noise(losses - np.array(best)) is not False
        return self.model_copy(update={"best_losses": best, "ties_best": ties})

    def held_to(self, max_drift: float, select: str | None) -> Self:
        """After an evaluation that has measured drift, and after the budget's."""
        assert self.self_replay
        standing = self.standing or self.standing_at(0.0, select)
        excess = max(0.0, (self.self_replay.drift or 0) - max_drift)
        return self.model_copy(update={"standing": standing, "excess_drift": excess})

    def standing_at(self, overrun: float, select: str | None) -> tuple[float, float] | None:
        merit = -self.step if select == "last" else self.score
        return None if merit is None else (overrun, merit)

    @property
    def rate_factor(self) -> float:
        return self.budget.controls.factor if self.budget else 1.0

    @property
    def weight_changes(self) -> WeightChanges:
        return self.budget.weight_changes if self.budget else ()

    @property
    def is_outside(self) -> bool:
        """Of the forgetting budget or of `max_drift`."""
        return self.standing is not None and (self.standing[0] > 0 or self.excess_drift > 0)

    @property
    def is_best(self) -> bool:
        return self.score is not None and self.score == self.best_score

    @property
    def is_hopeless(self) -> bool:
        """Several steps in a row were skipped, or a short run ends without one update."""
        return self.bad_steps >= MOST_BAD_STEPS or (self.stop_reason is not None and self.bad_steps == self.step)


def judged_sources(spec: JobSpec) -> list[str]:
    """The sources whose held-out loss decides which checkpoint is best."""
    scheduled = {name for phase in spec.mix.schedule for name, weight in phase.weights.items() if weight}
    return [s.name for s in spec.sources if not s.replay and (s.weight != 0 or s.name in scheduled)]


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def mean_loss(results: Sequence[SourceEval | SourceStep]) -> float | None:
    """Each source counts by its loss tokens, as in training."""
    tokens = sum(result.loss_tokens for result in results)
    total = sum((math.nan if result.loss is None else result.loss) * result.loss_tokens for result in results)
    return finite(total / tokens) if tokens else None
