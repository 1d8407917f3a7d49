"""What a run tells about itself. Fields may be added; none is ever removed or given another meaning."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter


class _Event(BaseModel):
    # A newer driver's fields pass through an older reader. A non-finite number is written as null.
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    seq: int = 0
    """Counts from 1 without gaps, across restarts."""
    time: float = 0
    """Unix seconds."""


class StatusEvent(_Event):
    """The run changed state. `succeeded`, `failed` and `stopped` are a driver's last words."""

    type: Literal["status"] = "status"
    status: Literal[
        "preparing", "waiting", "starting", "running", "restarting", "exporting", "succeeded", "failed", "stopped"
    ]
    reason: str | None = None
    """One sentence."""
    step: int | None = None
    """For `running`, the step after which training goes on: later steps that were reported before are redone."""
    total_steps: int | None = None
    """An estimate, unless `train.steps` ends the run."""
    workers: int | None = None
    user_error: bool = False
    """For `failed`: the spec or the data is at fault."""


class SourceStep(BaseModel):
    examples: int
    tokens: int
    loss_tokens: int
    loss: float | None
    weight: float = 0
    """The share that was asked for at this step."""
    objective: str | None = None
    """What `loss` is: `sft`, `dpo` or `kto`. Unless the spec names one, the rows decide."""
    metrics: dict[str, float | None] = Field(default_factory=dict)
    """What the source's objective measures beside its loss."""


class StepEvent(_Event):
    """One optimizer step. When a step is redone after a restart, its later event replaces the earlier."""

    type: Literal["step"] = "step"
    step: int
    loss: float | None
    """Before the update."""
    grad_norm: float | None
    """Before clipping."""
    learning_rate: float
    peak_learning_rate: float | None = None
    seconds: float
    """Since the previous step, less evaluation and saving."""
    tokens: int
    loss_tokens: int
    batch_digest: str
    sources: dict[str, SourceStep]
    progress: float = 0
    """From 0 to 1."""
    epochs: float = 0
    eta_seconds: float | None = None
    skipped: bool = False
    """The update was left out, because the loss or a gradient was not finite."""
    data_seconds: float = 0
    """The part of `seconds` that the slowest worker waited for its examples."""
    compute_seconds: float = 0
    """The part of `seconds` spent on the forward pass, the backward pass and the update."""
    peak_memory_bytes: int = 0


class SourceEval(BaseModel):
    loss: float | None
    loss_tokens: int
    metrics: dict[str, float | None] = Field(default_factory=dict)
    """The source's metrics of generated answers, and what its objective measures beside its loss."""
    answered_rows: int = 0
    """The size of the seeded sample that is answered at every evaluation."""


class EvalEvent(_Event):
    """Held-out loss of each source, without the rows that steer a budget. Step 0 is the untouched model."""

    type: Literal["eval"] = "eval"
    step: int
    sources: dict[str, SourceEval]
    drift: float | None = None
    """Under self-replay: the share of held-out own answers that now begin otherwise, by more than a near tie."""


class CheckpointEvent(_Event):
    """A checkpoint is whole in storage."""

    type: Literal["checkpoint"] = "checkpoint"
    step: int
    path: str
    """Relative to the run folder."""
    bytes: int = 0


class Rise(BaseModel):
    """Loss on some of a replay source's steering rows, relative to the base model's: 0.01 is 1% higher."""

    rise: float
    noise: float
    """One standard error."""
    rows: int


class MixEvent(_Event):
    """The shares that are asked for from this step on."""

    type: Literal["mix"] = "mix"
    step: int
    weights: dict[str, float]
    reason: str
    measured_step: int | None = None
    """For a decision of the forgetting budget: the step after which it was taken."""
    rises: dict[str, Rise] = Field(default_factory=dict)
    learning_rate_factor: float = 1
    """It applies from the step after `measured_step`."""


class NoticeEvent(_Event):
    """Something that a person should know."""

    type: Literal["notice"] = "notice"
    level: Literal["info", "warning"] = "warning"
    message: str
    step: int | None = None


Event = Annotated[
    StatusEvent | StepEvent | EvalEvent | CheckpointEvent | MixEvent | NoticeEvent, Field(discriminator="type")
]
EVENT: TypeAdapter[Event] = TypeAdapter(Event)
