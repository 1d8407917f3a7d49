"""`summary.json`: how a run ended, in figures."""

from typing import Literal

from pydantic import BaseModel, Field

from mixtune.runs.estimate import Speed


class Metric(BaseModel):
    """A figure over held-out rows, for the base model and for the delivered one."""

    before: float | None
    after: float | None
    rows: int
    interval: tuple[float, float] | None = None
    """Of `after - before`: 95%, paired over the rows. None for very few rows."""
    sampled_from: int | None = None
    """If `rows` are a seeded sample: how many there are in all."""


class SourceSummary(BaseModel):
    requested_share: float
    """In `mix.unit`, over the whole run."""
    realized_share: float
    passes: float
    skipped: dict[str, int]
    """Rows, by reason."""
    eval_loss_before: float | None = None
    eval_loss_after: float | None = None
    """Of the delivered checkpoint."""
    role: Literal["client", "replay", "watched"] | None = None
    """Like all that follow, set once the run has succeeded."""
    eval_rows: int | None = None
    eval_sampled_from: int | None = None
    """If the loss is of a seeded sample of the held-out rows: how many there are in all."""
    eval_change: float | None = None
    """Relative: 0.01 is a loss 1% higher than before."""
    eval_change_interval: tuple[float, float] | None = None
    """95%, from a paired bootstrap over the rows. None for very few rows."""
    rows_never_trained: int | None = None
    """Of a client source: held out, or not reached by the delivered step."""
    metrics: dict[str, Metric] = Field(default_factory=dict)
    """The one that leads the verdict comes first."""
    repeated_rows: int = 0
    """Held-out rows that repeat a trained row. They are in no loss, and in `metrics` only if a test file has them."""
    metrics_without_repeats: dict[str, Metric] = Field(default_factory=dict)
    """If `metrics` counts such rows."""
    answers_cut_off: tuple[int, int] | None = None
    """Scored answers that reached their limit of tokens: the base model's, and the delivered one's."""


class BudgetSummary(BaseModel):
    limit: float
    held: bool
    """On every replay source, both on the rows that steer and on those that judge."""
    beyond_noise: bool
    """It held, and so does the upper end of every interval."""
    checkpoint_inside: bool
    """Whether any checkpoint was inside on the rows that steer. If not, the closest was delivered."""
    source: str
    """The replay source whose loss rose most."""
    rise: float | None
    """On its rows that judge."""


class SelfReplaySummary(BaseModel):
    drift: float
    """Of the delivered checkpoint."""
    max_drift: float
    prompts: int
    """That drift is measured on."""


class ScaledBack(BaseModel):
    """No checkpoint was inside the limits on forgetting, so the delivered model lies between the base and this one."""

    step: int
    share: float
    """Of the way from the base to that checkpoint."""
    loss: float | None
    """That checkpoint's held-out loss over the client's sources."""


class ExactMatch(BaseModel):
    """The share of held-out rows with a short reference that each model answers with exactly that."""

    rows: int
    before: float
    after: float


class GgufSummary(BaseModel):
    """A GGUF file, and its mean loss in llama.cpp on a sample of the client's held-out rows."""

    file: str
    quantize: str
    bytes: int
    rows: int = 0
    loss: float | None = None
    """None if no row was scored."""
    loss_unquantized: float | None = None
    """On the same rows: as the run measured it, or else in llama.cpp at f16."""
    loss_before: float | None = None
    """The base model's, if the run measured it on those rows."""
    warnings: list[str] = Field(default_factory=list)

    @property
    def lost(self) -> float | None:
        """The share of training's gain that the file gives back."""
        if self.loss is None or self.loss_unquantized is None or (self.loss_before or 0) <= self.loss_unquantized:
            return None
        return (self.loss - self.loss_unquantized) / ((self.loss_before or 0) - self.loss_unquantized)

    @property
    def cost(self) -> str:
        """What quantising cost, in words."""
        if self.loss is None or self.loss_unquantized is None:
            return f"What {self.quantize} costs was not measured: no held-out row of the client could be scored."
        rows = f"{self.rows} held-out {'row' if self.rows == 1 else 'rows'}"
        said = f"On {rows}, loss is {self.loss:.4f} at {self.quantize}, and {self.loss_unquantized:.4f} as trained."
        if self.lost is None:
            return said
        kept = f"{min(max(1 - self.lost, 0), 1):.1%}"
        return f"{said} The base model has {self.loss_before:.4f}, so the file keeps {kept} of what training gained."


class Pushed(BaseModel):
    """A model on the Hub."""

    repo: str
    url: str
    commit: str
    private: bool
    warnings: list[str] = Field(default_factory=list)


class Summary(BaseModel):
    format_version: int = 1
    status: Literal["succeeded", "failed", "stopped"]
    stop_reason: str
    """`steps`, `tokens`, `epochs`, `patience`, `max_hours`, `signal` or `error`."""
    error: str | None = None
    verdict: str | None = None
    """What was learned, what was forgotten and whether the budget held, in words."""
    forgetting_budget: BudgetSummary | None = None
    self_replay: SelfReplaySummary | None = None
    scaled_back: ScaledBack | None = None
    exact_match: ExactMatch | None = None
    steps: int = 0
    selected_step: int | None = None
    seconds: float = 0
    """Spent on the training steps that count, without start-up, evaluation and saving."""
    tokens: int = 0
    tokens_per_second: float = 0
    speed: Speed | None = None
    """What the estimates of later runs rest on."""
    peak_memory_bytes: int = 0
    """Of the worker that needed most: device memory on a GPU, resident memory on a CPU."""
    trainable_parameters: int = 0
    frozen_parameters: int = 0
    versions: dict[str, str] = Field(default_factory=dict)
    sources: dict[str, SourceSummary] = Field(default_factory=dict)
    benchmarks: dict[str, dict[str, Metric]] = Field(default_factory=dict)
    """By lm-eval's task or group, and by its metric."""
    gguf: GgufSummary | None = None
    """Of `gguf/`. Like `hub`, None also if it was asked for and failed."""
    hub: Pushed | None = None

    @property
    def missed_drift(self) -> str | None:
        """One sentence for a status line, if self-replay did not hold the model."""
        held = self.self_replay
        if held is None or held.drift <= held.max_drift:
            return None
        return f"Drift is {held.drift:.0%}, and self_replay.max_drift allows {held.max_drift:.0%}."

    @property
    def missed_budget(self) -> str | None:
        """One sentence for a status line, if the forgetting budget did not hold."""
        budget = self.forgetting_budget
        if budget is None or budget.held:
            return None
        rise = "not finite" if budget.rise is None else f"{budget.rise:+.2%}"
        closest = "" if budget.checkpoint_inside else " no checkpoint was inside it, and in the closest"
        missed = f"The forgetting budget of {100 * budget.limit:g}% was missed"
        return f"{missed}:{closest} loss on {budget.source} is {rise}."
