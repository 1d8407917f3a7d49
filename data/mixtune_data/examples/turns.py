"""Fits a long conversation into `max_length` by cutting it between turns, never between a question and its answer.

Every part keeps the system prompt and the tools. One that starts amid a run of tool calls also keeps the user's
question, and the call whose result it starts with.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from mixtune_data.examples.codec import MaskedIds
from mixtune_data.rows.content import Conversation
from mixtune_data.rows.messages import Message, as_context

Measure = Callable[[Conversation], MaskedIds]

_EARLIER_EXCHANGES = 16
"""Each part repeats this many at most, or a chat would cost the square of its turns."""
_QUESTION, _ANSWER = Message("user", "?"), Message("assistant", ".")


class _Turns:
    def __init__(self, whole: Conversation) -> None:
        self.whole = whole
        messages = whole.messages
        self.head = next(index for index, message in enumerate(messages) if message.role != "system")
        later = range(self.head + 1, len(messages))
        self.starts = [self.head, *(at for at in later if messages[at - 1].role == "assistant" != messages[at].role)]
        """Where a part may start."""
        self.questions = [at for at in self.starts if at == self.head or messages[at].role != "tool"]

    def question_before(self, start: int) -> int:
        return self.questions[bisect.bisect_right(self.questions, start) - 1]

    def opening(self, start: int) -> list[Message]:
        """The question that is being answered at `start`."""
        messages, first = self.whole.messages, self.question_before(start)
        return messages[first : next(at for at in range(first, len(messages)) if messages[at].role == "assistant")]

    def around(self, messages: list[Message]) -> Conversation:
        return replace(self.whole, messages=self.whole.messages[: self.head] + messages)

    def part(self, start: int, end: int | None) -> Conversation:
        messages = self.whole.messages
        if self.question_before(start) == start:
            return self.around(messages[start:end])
        return self.around(self.opening(start) + as_context([messages[start - 1]]) + messages[start:end])


def split_at_turns(whole: Conversation, total: int, length: int, measure: Measure) -> tuple[list[MaskedIds], bool]:
    """The parts of its `total` tokens, and whether an answer was left out because its question fills `length`.

    They are filled from the end, so the last answer has the most context. One exchange alone may still be too long.
    """
    turns = _Turns(whole)
    if len(measure(turns.around([_QUESTION, _ANSWER])).ids) > length:
        return [], True
    answers = [index for index, message in enumerate(whole.messages) if message.is_answer]
    parts, end, count, lost = [], len(whole.messages), max(len(turns.starts) * length // total, 1), False

    @functools.cache
    def fills_it(question: int) -> bool:
        return len(measure(turns.around([*turns.opening(question), _ANSWER])).ids) > length

    while left := bisect.bisect_left(answers, end):
        end = answers[left - 1] + 1
        choices = bisect.bisect_left(turns.starts, end)
        question = turns.question_before(end - 1)
        if turns.starts[choices - 1] != question and fills_it(question):
            end, lost = question, True
            continue
        tokens = functools.cache(lambda start, end=end: measure(turns.part(start, end)))

        def fits(count: int, choices: int = choices, tokens: Callable[[int], MaskedIds] = tokens) -> bool:
            return len(tokens(turns.starts[choices - count]).ids) <= length

        count = _most(fits, count, choices)
        end = turns.starts[choices - count]
        if end < question:  # rather no earlier exchange than half of one
            end = turns.questions[bisect.bisect_left(turns.questions, end)]
        parts.append(tokens(end))
    return parts[::-1], lost


def latest_turns(sides: Sequence[Conversation], length: int, measure: Measure) -> list[MaskedIds]:
    """Answers to one prompt, all without as few of its earliest turns as they can."""
    turns = [_Turns(side) for side in sides]
    first_answer = next(index for index, message in enumerate(sides[0].messages) if message.is_answer)
    starts = [start for start in turns[0].starts if start <= first_answer]

    @functools.cache
    def tokens(count: int) -> list[MaskedIds]:
        return [measure(side.part(starts[-count], None)) for side in turns]

    return tokens(_most(lambda count: all(len(side.ids) <= length for side in tokens(count)), 1, len(starts)))


def by_reasoned_exchange(whole: Conversation) -> list[Conversation]:
    """For a template that prints reasoning only after the last question: each exchange that has any ends a part.

    So every answer is trained with its reasoning, after the earlier ones without theirs, as the model will see them.
    """
    turns, messages, parts, untrained = _Turns(whole), whole.messages, [], 0
    bounds = [*turns.questions, len(messages)]
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        reasons = any(one.is_answer and (one.reasoning or "</think>" in one.content) for one in messages[start:end])
        if reasons or end == len(messages):
            own = messages[bounds[untrained] : end]
            if any(message.is_answer for message in own):
                earlier = messages[bounds[max(untrained - _EARLIER_EXCHANGES, 0)] : bounds[untrained]]
                parts.append(turns.around(as_context(earlier) + own))
            untrained = number + 1
    return parts


def _most(fits: Callable[[int], bool], guess: int, limit: int) -> int:
    """The largest count up to `limit` that fits, or else 1. Each try renders a part, so they stay near the guess."""
    low, high, count, stride = 1, limit, min(guess, limit), 1
    while low < high:
        if count == low or fits(count):
            low, count = count, count + stride
        else:
            high, count = count - 1, count - stride
        stride *= 2
        count = count if low < count <= high else (low + high + 1) // 2
    return low
