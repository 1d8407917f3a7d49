"""`predictions.jsonl`: both models' answers as text, and how often they are the reference."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from mixtune.runs.summary import ExactMatch
from mixtune_trainers.answers.questions import is_short
from mixtune_trainers.answers.stored import Answers


class Prediction(BaseModel):
    format_version: int = 1
    source: str | None
    """None for one of `eval.prompts`, like `origin` and `reference`."""
    origin: str | None
    prompt: str
    reference: str | None
    base: str
    tuned: str
    rejected: str | None = None
    """A preference row's rejected or bad answer."""
    repeat: bool = False
    """The row repeats a trained one."""
    max_new_tokens: int = 0
    cut_off: tuple[bool, bool] = (False, False)
    """Like the next two, for the base model and for the tuned one."""
    labels: tuple[str | None, str | None] | None = None
    """The label that each answer counts as, where the answers are labels."""
    scores: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """By the metrics that are means over rows."""
    confidence: float | None = None
    """For a wrong label of the tuned model: its probability."""
    continues_text: bool = Field(default=False, exclude=True)


def predictions_of(base: Answers, tuned: Answers) -> list[Prediction]:
    earlier = {(row.source, row.origin, row.prompt): row for row in base.rows}
    pairs = ((earlier.get((row.source, row.origin, row.prompt)), row) for row in tuned.rows)
    return [
        Prediction(**now.model_dump() | {"base": was.text, "tuned": now.text, "cut_off": (was.cut_off, now.cut_off)})
        for was, now in pairs
        if was
    ]


def exact_match(predictions: Sequence[Prediction]) -> ExactMatch | None:
    """Over the rows with a short reference, if most have one. Case and surrounding space do not count."""
    held_out = [one for one in predictions if one.source]
    short = [
        [(text or "").strip().casefold() for text in (one.reference, one.base, one.tuned)]
        for one in held_out
        if is_short(one.reference, one.continues_text)
    ]
    if 2 * len(short) <= len(held_out):
        return None
    return ExactMatch(
        rows=len(short),
        before=sum(base == reference for reference, base, _ in short) / len(short),
        after=sum(tuned == reference for reference, _, tuned in short) / len(short),
    )
