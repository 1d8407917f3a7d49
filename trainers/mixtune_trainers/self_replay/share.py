"""Self-replay's weight in the loss, where the spec gives none. Pure."""

from collections.abc import Collection, Sequence
from itertools import groupby
from statistics import median_low

from mixtune_data.batch import Example
from mixtune_trainers.self_replay.loss import deciding_tokens

USUAL_SHARE, _FOR_LONG_ANSWERS = 0.33, 0.1
_LONG_ANSWER = 32


def share_for(sources: Collection[Sequence[Example]]) -> float:
    """Long answers in no fixed voice pull little on how others begin. A larger share would only slow their task."""
    long = all(rows and _median_answer(rows) > _LONG_ANSWER and not deciding_tokens(rows) for rows in sources)
    return _FOR_LONG_ANSWERS if long else USUAL_SHARE


def _median_answer(rows: Sequence[Example]) -> int:
    """Each trained turn of a conversation is an answer of its own."""
    return median_low(len(list(turn)) for row in rows for trained, turn in groupby(row.loss_mask) if trained)
