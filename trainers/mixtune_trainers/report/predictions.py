"""`predictions.jsonl`: both models' answers as text, and how often they are the reference."""

from collections.abc import Sequence

from pydantic import BaseModel

from mixtune.runs.summary import ExactMatch
from mixtune_trainers.report.answers import Answers
from mixtune_trainers.report.questions import Wording, mostly_short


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


def predictions_of(answers: Answers, wording: Wording) -> list[Prediction]:
    return [
        Prediction(
            source=question.source,
            origin=question.origin,
            prompt=question.prompt,
            reference=question.reference,
            rejected=question.rejected,
            base=wording.text(base, after=question.tokens),
            tuned=wording.text(tuned, after=question.tokens),
        )
        for question, base, tuned in answers.pairs
    ]


def exact_match(answers: Answers, predictions: Sequence[Prediction]) -> ExactMatch | None:
    """Over the rows with a short reference, if most have one. Case and surrounding space do not count."""
    held_out = [(pair[0], one) for pair, one in zip(answers.pairs, predictions, strict=True) if one.source]
    if not mostly_short([question for question, _ in held_out]):
        return None
    short = [
        [(text or "").strip().casefold() for text in (p.reference, p.base, p.tuned)] for q, p in held_out if q.is_short
    ]
    return ExactMatch(
        rows=len(short),
        before=sum(base == reference for reference, base, _ in short) / len(short),
        after=sum(tuned == reference for reference, _, tuned in short) / len(short),
    )
