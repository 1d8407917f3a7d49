"""What a row can hold."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mixtune_data.rows.messages import Message

Objective = Literal["sft", "dpo", "kto"]


@dataclass(frozen=True)
class Passage:
    """Text that is trained without a chat template."""

    format: str
    text: str
    answer_start: int = 0
    """The first character of the answer; 0 in plain text."""
    literals: tuple[tuple[int, int], ...] = ()
    """The spans that the source's `template` wrote. Only there does a control token's name mean the token."""


@dataclass(frozen=True)
class Conversation:
    format: str
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TokenIds:
    ids: list[int]
    trained: list[bool]
    format: str = "tokens"


@dataclass(frozen=True)
class Preference:
    """One prompt with a chosen and a rejected answer, or with one answer that is good or bad."""

    sides: tuple[Passage, ...] | tuple[Conversation, ...]
    """The prompt with each answer."""
    good: bool = True

    @property
    def format(self) -> str:
        return self.sides[0].format

    @property
    def objective(self) -> Objective:
        return "dpo" if len(self.sides) == 2 else "kto"


Shape = Passage | Conversation | TokenIds | Preference


def is_plain(shape: Shape) -> bool:
    """Whether it is text with no question and no answer."""
    if isinstance(shape, TokenIds):
        return all(shape.trained[1:])
    return isinstance(shape, Passage) and not shape.answer_start
