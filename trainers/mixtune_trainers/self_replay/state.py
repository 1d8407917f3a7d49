"""Self-replay's part of a checkpoint, its size, and how drift steers it. Pure."""

from collections.abc import Collection, Sequence
from statistics import median_low
from typing import Self

from pydantic import BaseModel, ConfigDict

from mixtune_trainers.self_replay.drift import drift_of

HELD_OUT, HELD_OUT_IN_FORM = 64, 24
OPENING_TOKENS = 8
"""An answer's voice, or a label in its place, is chosen this early."""

ENGLISH = "en"
LONGEST_PROMPT = 512

_LONG_PROMPT = 64
_MOST_PRESSURE = 8
_TOKENS_A_PROMPT = 32
_SHARE_OF_TOKENS = 0.15
_TRAINED_TOKENS_AN_ANSWER = 200


def long_prompt_tokens(sources: Collection[Sequence[int]]) -> int:
    """From the tokens of each source's prompts: the usual length in the longest source, or 0 if that is short."""
    tokens = max((median_low(lengths) for lengths in sources if lengths), default=0)
    return min(tokens, LONGEST_PROMPT) if tokens > _LONG_PROMPT else 0


class Form(BaseModel):
    """Of the further prompts that the model writes in the languages, or at the length, of the client's.

    A model learns whatever sets the client's rows apart most easily. If only they are German, or only they are long, it
    gives the client's answer to every German or long prompt.
    """

    model_config = ConfigDict(frozen=True)

    languages: tuple[str, ...]
    tokens: int
    """0 for short questions."""
    written: int
    per_step: int
    """They are part of all that a step replays."""


class SelfReplayState(BaseModel):
    model_config = ConfigDict(frozen=True)

    written: int
    """How many prompts the model writes."""
    per_step: int
    key: str
    """Names the stored answers."""
    form: Form | None = None
    held_out: int = 0
    """How many answers drift is measured on."""
    pressure: float = 1
    """A factor on the weight that `self_replay.share` gives."""
    drift: float | None = None
    """Of the latest evaluation."""

    @classmethod
    def sized(cls, steps: int, step_tokens: float, key: str) -> Self:
        """An answer for each draw, as far as the job can afford them.

        One that comes again is overcorrected: its loss is then several times a new one's, and its gradient crowds out
        the task's.
        """
        per_step = min(max(round(_SHARE_OF_TOKENS * step_tokens / _TOKENS_A_PROMPT), 8), 512)
        affordable = min(max(int(steps * step_tokens / _TRAINED_TOKENS_AN_ANSWER), 320), 4096)
        return cls(written=HELD_OUT + min(steps * per_step, affordable), per_step=per_step, key=key)

    def with_form(self, steps: int, languages: Sequence[str], tokens: int) -> Self:
        """Half of what is replayed is in the client's form, or less where its prompts are long."""
        languages = tuple(one for one in languages if tokens or one != ENGLISH)
        if not (languages or tokens):
            return self
        cost = max(tokens / _TOKENS_A_PROMPT, 1)
        per_step = max(min(round(self.per_step / cost), self.per_step // 2), 2)
        trained = min(steps * per_step, max(round((self.written - HELD_OUT) / 2 / cost), 64))
        form = Form(
            languages=languages or (ENGLISH,), tokens=tokens, written=HELD_OUT_IN_FORM + trained, per_step=per_step
        )
        return self.model_copy(update={"form": form})

    def after_evaluation(self, changes: Sequence[float], max_drift: float) -> Self:
        drift = drift_of(changes)
        pressure = min(2 * self.pressure, _MOST_PRESSURE) if drift > max_drift else self.pressure
        return self.model_copy(update={"drift": drift, "held_out": len(changes), "pressure": pressure})
