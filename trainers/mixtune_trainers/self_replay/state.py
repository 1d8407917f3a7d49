"""Self-replay's part of a checkpoint, its size, and how drift steers it. Pure."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict

from mixtune_trainers.self_replay.drift import drift_of

HELD_OUT = 64
OPENING_TOKENS = 8
"""An answer's voice, or a label in its place, is chosen this early."""

_MOST_PRESSURE = 8
_TOKENS_A_PROMPT = 32
_SHARE_OF_TOKENS = 0.15


class SelfReplayState(BaseModel):
    model_config = ConfigDict(frozen=True)

    written: int
    """How many prompts the model writes."""
    per_step: int
    key: str
    """Names the stored answers."""
    held_out: int = 0
    """How many answers drift is measured on."""
    pressure: float = 1
    """A factor on the weight that `self_replay.share` gives."""
    drift: float | None = None
    """Of the latest evaluation."""

    @classmethod
    def sized(cls, steps: int, step_tokens: float, key: str) -> Self:
        """Many short answers keep more than a few long ones. A large job can afford more of them."""
        per_step = min(max(round(_SHARE_OF_TOKENS * step_tokens / _TOKENS_A_PROMPT), 8), 512)
        affordable = min(max(int(steps * step_tokens / 2000), 320), 4096)
        return cls(written=HELD_OUT + min(steps * per_step, affordable), per_step=per_step, key=key)

    def after_evaluation(self, changes: Sequence[float], max_drift: float) -> Self:
        drift = drift_of(changes)
        pressure = min(2 * self.pressure, _MOST_PRESSURE) if drift > max_drift else self.pressure
        return self.model_copy(update={"drift": drift, "held_out": len(changes), "pressure": pressure})
