"""Applies a source's `redact` to all of a row that the model would see. Columns that are not used are not searched."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mixtune.spec.redact import RedactSpec
from mixtune_data.rows.content import Conversation, Passage, Preference, Shape
from mixtune_data.rows.messages import Message
from mixtune_data.rows.record import SECRET, SkippedRowError
from mixtune_data.sensitive.patterns import NOUNS, Finding, findings

GRAVE = ("keys", "cards")
MASKS = {"keys": "[KEY]", "cards": "[CARD]", "accounts": "[ACCOUNT]", "emails": "[EMAIL]", "phones": "[PHONE]"}
_NO_CHOICES = RedactSpec()

_Spans = tuple[tuple[int, int], ...]


class Screen:
    """For one row."""

    def __init__(self, choices: RedactSpec | None) -> None:
        self._choices, self._masks = choices or _NO_CHOICES, 0
        self.found: dict[str, str] = {}
        """For each kind, the first value in words that do not give it away."""

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [self._shape(shape) for shape in shapes]

    def require_trainable(self) -> None:
        for kind, described in self.found.items():
            if getattr(self._choices, kind) == "drop":
                raise SkippedRowError("redact", f"The row holds {described}.")
        for kind in GRAVE:
            if kind in self.found and getattr(self._choices, kind) is None:
                raise SkippedRowError(SECRET, f"The row holds {self.found[kind]}.")

    def _shape(self, shape: Any) -> Any:
        before = self._masks
        match shape:
            case Passage():
                text, ((start, _), *literals) = self._text(shape.text, ((shape.answer_start, 0), *shape.literals))
                changes: dict[str, Any] = {"text": text, "answer_start": start, "literals": tuple(literals)}
            case Conversation():
                changes = {"messages": [*map(self._message, shape.messages)], "tools": self.value(shape.tools)}
            case Preference():
                changes = {"sides": tuple(map(self._shape, shape.sides))}
            case _:
                return shape
        return shape if self._masks == before else replace(shape, **changes)

    def _message(self, message: Message) -> Message:
        before = self._masks
        content, masked = self._text(message.content, message.masked)
        calls = tuple(replace(call, arguments=self.value(call.arguments)) for call in message.calls)
        reasoning = message.reasoning and self.value(message.reasoning)
        if self._masks == before:
            return message
        return replace(message, content=content, masked=masked, calls=calls, reasoning=reasoning)

    def value(self, value: Any, name: str = "") -> Any:
        """A value is read after its name, which may say what it is."""
        if isinstance(value, dict):
            return {key: self.value(inner, f"{key}: ") for key, inner in value.items()}
        if isinstance(value, list):
            return [self.value(inner, name) for inner in value]
        if not isinstance(value, str | int):
            return value
        text, ((start, _),) = self._text(f"{name}{value}", ((len(name), 0),))
        return value if text[start:] == str(value) else text[start:]

    def _text(self, text: str, spans: _Spans) -> tuple[str, _Spans]:
        """With its spans moved to where their characters now are."""
        masked = []
        for one in findings(text):
            self.found.setdefault(one.kind, _described(text, one))
            if getattr(self._choices, one.kind) == "mask":
                masked.append(one)
        if not masked:
            return text, spans
        self._masks += 1

        def moved(at: int) -> int:
            return at + sum(len(MASKS[kind]) - (min(end, at) - start) for start, end, kind in masked if start < at)

        ends = itertools.chain([0], (one.end for one in masked))
        parts = [text[end : one.start] + MASKS[one.kind] for end, one in zip(ends, masked, strict=False)]
        return "".join(parts) + text[masked[-1].end :], tuple((moved(low), moved(high)) for low, high in spans)


def _described(text: str, finding: Finding) -> str:
    value = text[finding.start : finding.end]
    if finding.kind == "keys" and value.startswith("-----"):
        return "a private key"
    hint = f"begins with {value[:4]}" if finding.kind == "keys" else f"ends in {value[-4:]}"
    return NOUNS[finding.kind] + f" that {hint}" * (finding.kind != "emails")
