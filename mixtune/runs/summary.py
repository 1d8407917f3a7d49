"""`summary.json`: how a run ended, in figures."""

from typing import Literal

from pydantic import BaseModel, Field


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


class Summary(BaseModel):
    format_version: int = 1
    status: Literal["succeeded", "failed", "stopped"]
    stop_reason: str
    """`steps`, `tokens`, `epochs`, `patience`, `signal` or `error`."""
    error: str | None = None
    steps: int = 0
    selected_step: int | None = None
    seconds: float = 0
    """Spent on the training steps that count, without start-up, evaluation and saving."""
    tokens: int = 0
    tokens_per_second: float = 0
    peak_memory_bytes: int = 0
    """Of the worker that needed most: device memory on a GPU, resident memory on a CPU."""
    trainable_parameters: int = 0
    frozen_parameters: int = 0
    versions: dict[str, str] = Field(default_factory=dict)
    sources: dict[str, SourceSummary] = Field(default_factory=dict)
