"""What the driver gives its workers, and what they tell it besides events."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from mixtune.runs.checkpoints import ShardRecord
from mixtune.runs.folder import RunFolder
from mixtune.spec import JobSpec
from mixtune_trainers.phases import RunPhase
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.training.state import TrainerState


@dataclass(frozen=True)
class Assignment:
    spec: JobSpec
    folder: RunFolder
    layout: Layout
    total_steps: int
    """An estimate, unless `train.steps` ends the run."""
    state: TrainerState
    """Of the checkpoint to go on from; step 0 for a new run."""
    code: dict[str, bytes]
    """The source files behind `model.factory` and the user's own metrics, by relative path."""
    model_fingerprint: str
    own_prompts: Sequence[str] = field(default=(), kw_only=True)
    """From `self_replay.prompts`."""
    deadline: float | None = field(default=None, kw_only=True)
    """The Unix time by which the workers should be done, under `compute.max_hours`."""
    answer_step: int | None = None
    """Set if training is over, and only the answers of this checkpoint are missing."""


@dataclass(frozen=True)
class Joined:
    """A worker's process is up."""

    node: str


@dataclass(frozen=True)
class Entered:
    rank: int
    phase: RunPhase


@dataclass(frozen=True)
class Pulse:
    """Long work that is no step is getting on."""


@dataclass(frozen=True)
class Evaluated:
    """The loss and metrics of each held-out example, by source."""

    step: int
    values: dict[str, list[dict[str, float]]]


@dataclass(frozen=True)
class ShardSaved:
    step: int
    record: ShardRecord
    state: TrainerState | None
    """From rank 0."""
    seconds: float


@dataclass(frozen=True)
class Failure:
    kind: Literal["user", "fatal", "memory", "other", "contact"]
    """`user` and `fatal` are never retried. `contact` is mostly the effect of another worker's failure."""
    message: str
    micro_batch_tokens: int | None = None
    """For `memory`: the largest micro-batch of several examples in the step, 0 if each example went alone."""
    details: str = ""
