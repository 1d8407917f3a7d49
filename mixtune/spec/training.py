"""Internal: the `train`, `eval`, `checkpoints` and `compute` sections."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from mixtune.spec.fields import (
    AnyCase,
    Auto,
    BelowOne,
    Count,
    Interval,
    NonNegative,
    NotAFlag,
    Positive,
    Section,
    Switch,
    Text,
    Texts,
    Whole,
    WholeOrFraction,
    one_of,
    refusal,
)
from mixtune.spec.metrics import JudgeSpec


class TrainSpec(Section):
    """How long and how fast to train. The first limit reached ends the run; with none, the data decides."""

    epochs: Positive | None = None
    steps: Count | None = None
    tokens: Count | None = None
    """Counts all tokens, replay included."""
    max_length: Annotated[int, Field(ge=2), NotAFlag] | None = None
    """Tokens an example; what the supervised rows need, from 2048, within the model's limit unless given."""
    batch_tokens: Count | None = None
    """Size of one optimizer step over all workers; chosen from the data unless given."""
    batch_examples: Count | None = None
    learning_rate: Positive | None = None
    """Unless given, 1e-5 to 1e-4 for full tuning and 2e-4 to 1e-3 for LoRA, by width; less for preferences."""
    min_learning_rate: NonNegative = 0
    schedule: Annotated[Literal["cosine", "linear", "constant"], AnyCase] = "cosine"
    warmup: WholeOrFraction = 0.05
    """Steps, or a fraction of the run below 1."""
    weight_decay: NonNegative = 0.01
    betas: Annotated[tuple[BelowOne, BelowOne], one_of("two numbers below 1, such as [0.9, 0.999]")] | None = None
    """Unless given, [0.9, 0.999]; the first is 0.5 on supervised rows with self-replay."""
    eps: Positive = 1e-8
    max_grad_norm: NonNegative = 1.0
    """0 turns clipping off."""

    @model_validator(mode="after")
    def _one_batch_size(self) -> Self:
        if self.batch_tokens and self.batch_examples:
            raise refusal("cannot be combined with train.batch_tokens. Remove one of them", "batch_examples")
        return self


def _selection(select: str) -> str:
    source, _, figure = select.rpartition("/")
    if source and figure:
        return select
    if select.strip().lower() not in ("best", "last"):
        raise ValueError("should be best, last, or a source and its metric, such as client/accuracy")
    return select.strip().lower()


class EvalSpec(Section):
    """When to measure held-out loss and metrics, and what follows from them."""

    every: Interval | None = None
    """0.2 of the run, and at least every 500 steps, unless given."""
    select: Annotated[Text, AfterValidator(_selection)] | None = None
    """The checkpoint to deliver: `last`, `best` by held-out loss, or the best by a metric, as `SOURCE/METRIC`."""
    patience: Count | None = None
    """Stop after this many evaluations without a gain of `min_improvement`, in the loss or the metric that selects."""
    min_improvement: BelowOne = 0
    """Relative: 0.05 asks for a loss 5% lower, or a metric 5% higher."""
    prompts: Annotated[Texts, Field(max_length=100)] = Field(default_factory=list)
    """The report answers these with the base and the tuned model; a few held-out prompts unless given."""
    share: Annotated[float, Field(ge=0, le=10), NotAFlag] = 0.1
    """Of the training's compute, for answers at the evaluations; 0 answers only before and after the run."""
    rows: Annotated[Count | Annotated[Literal["all"], AnyCase], one_of("a number from 1, or all")] | None = None
    """Of each source, answered before and after the run; all unless that is dear."""
    max_new_tokens: Annotated[int, Field(ge=1, le=2**20), NotAFlag] | None = None
    """The longest answer; half as long again as the references unless given."""
    judge: JudgeSpec | None = None
    benchmarks: Annotated[Texts, Field(max_length=50)] = Field(default_factory=list)
    """Tasks of lm-eval, or files that define them, for the base and the delivered model."""
    benchmark_rows: Annotated[Count, Field(le=10**9)] | None = None
    """A seeded sample of each task; all its rows unless given."""

    @property
    def selecting(self) -> tuple[str, str] | None:
        """The source and the metric that `select` names."""
        source, _, figure = (self.select or "").rpartition("/")
        return (source, figure) if source else None


class CheckpointsSpec(Section):
    """When to save, and how much to keep."""

    every: Interval | None = None
    """With each evaluation, and at least every 10 minutes, unless given."""
    keep: Annotated[Count | Annotated[Literal["all"], AnyCase], one_of("a number from 1, or all")] = 3
    """How many besides the best."""


class ComputeSpec(Section):
    """Where and how the run executes. Nothing here changes what a step trains."""

    workers: Annotated[Count | tuple[Count, Count], one_of("a number from 1, or [min, max]")] = 1
    accelerator: Text | None = None
    """A Ray accelerator type, such as `H100`."""
    device: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], AnyCase] = "auto"
    zero_stage: Annotated[Annotated[int, Field(ge=0, le=3), NotAFlag] | Auto, one_of("0, 1, 2, 3 or auto")] = "auto"
    offload: Switch = "auto"
    micro_batch_tokens: Annotated[Count | Auto, one_of("a number from 1, or auto")] = "auto"
    activation_checkpointing: Switch = "auto"
    compile: Switch = "auto"
    sequence_parallel: Count = 1
    """How many workers share each sequence."""
    max_restarts: Whole = 3
    """Restarts in a row without progress before the run fails."""
    max_hours: Positive | None = None
    """Ends the run in time to deliver its best model and its report. Pauses and waits for workers do not count."""

    @property
    def min_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[0]

    @property
    def max_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[1]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_workers > self.max_workers:
            raise refusal("is [min, max], so the smaller number comes first", "workers")
        if self.min_workers % self.sequence_parallel or self.max_workers % self.sequence_parallel:
            raise refusal(f"must be a multiple of compute.sequence_parallel ({self.sequence_parallel})", "workers")
        if self.accelerator and self.device == "cpu":
            raise refusal("names a GPU, but compute.device is cpu. Remove one of them", "accelerator")
        return self
