"""What a run made of a preference source, in words, and two ways in which its accuracy can mislead. Pure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from mixtune.runs.summary import SourceSummary
from mixtune_trainers.metrics.figure import LEAST_ROWS_FOR_INTERVAL
from mixtune_trainers.report.rows import Row

LABELS = {
    "preference_accuracy": "Preference accuracy",
    "margin": "Margin",
    "chosen_logp": "Log-probability a token, chosen or good answers",
    "rejected_logp": "Log-probability a token, rejected or bad answers",
}
_NOTABLE_FALL = 0.02  # Of the likelihood of a token.
_TELLING_LENGTH = 0.7


def in_words(name: str, source: SourceSummary) -> str | None:
    accuracy = source.metrics.get("preference_accuracy")
    if accuracy is None or accuracy.after is None:
        return None
    is_clear = accuracy.interval and not accuracy.interval[0] <= 0 <= accuracy.interval[1]
    moved = f"On {name} the model moved the preferred way on {accuracy.after:.0%} of {accuracy.rows:,} held-out rows"
    return f"{moved}." if is_clear else f"{moved}, which chance could explain."


def doubts(sources: Mapping[str, SourceSummary], rows: Mapping[str, Sequence[Row]]) -> Iterator[str]:
    for name, source in sources.items():
        chosen, accuracy = source.metrics.get("chosen_logp"), source.metrics.get("preference_accuracy")
        if chosen and chosen.interval and chosen.interval[1] < 0:
            fall = -math.expm1((chosen.after or 0) - (chosen.before or 0))
            if fall >= _NOTABLE_FALL:
                yield (
                    f"The chosen answers of {name} became {fall:.0%} less likely a token: lower train.learning_rate, "
                    "raise beta, or add them as a supervised source."
                )
        if accuracy and accuracy.rows >= LEAST_ROWS_FOR_INTERVAL:
            longer = _right_by_length(rows[name])
            share, kind = (longer, "longer") if longer >= 0.5 else (1 - longer, "shorter")
            if share >= max(_TELLING_LENGTH, accuracy.after or 0):
                yield (
                    f"Length alone explains the preference of {name}: taking the {kind} answer is right on "
                    f"{share:.0%} of its held-out rows, and the model does no better."
                )


def _right_by_length(rows: Sequence[Row]) -> float:
    """How often the longer answer is the preferred one. A single answer is compared with the median."""
    lengths = [[one.loss_tokens for one in row.example.sequences()] for row in rows]
    middle = median(own[0] for own in lengths)
    leads = [
        (own[0] - (own[1] if len(own) > 1 else middle)) * (1 if row.example.good else -1)
        for own, row in zip(lengths, rows, strict=True)
    ]
    return fmean(0.5 if lead == 0 else lead > 0 for lead in leads)
