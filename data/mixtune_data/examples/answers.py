"""What a source's answers look like, and the metrics that suit them."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field

from mixtune.errors import UserError
from mixtune_data.rows.content import Conversation, Passage, Shape

MOST_LABELS = 1000
_LABEL_CHARACTERS, _SHORT_CHARACTERS = 100, 48
_NUMBER = r"[-−]?[$€£]?\d[\d,]*(\.\d+)?%?"
_FINAL_NUMBER = re.compile(rf"(\A|####|\\boxed\{{|\banswer( is:?|:))\s*{_NUMBER}[}}$.]*\Z", re.IGNORECASE)


def last_answer(shape: Shape) -> tuple[str, bool] | None:
    """Its text without reasoning, and whether any answer calls a tool. None if the row has no answer."""
    if isinstance(shape, Conversation):
        answers = [message for message in shape.messages if message.is_answer]
        return answers[-1].content.rpartition("</think>")[2].strip(), any(answer.calls for answer in answers)
    if isinstance(shape, Passage) and shape.answer_start:
        return shape.text[shape.answer_start :].strip(), False
    return None


@dataclass
class AnswerShapes:
    rows: Counter[str] = field(default_factory=Counter)
    """Under `all`, and under each metric that could score them."""
    labels: Counter[str] = field(default_factory=Counter)
    """The answers that could be labels, until there are too many."""

    def count(self, shape: Shape) -> None:
        if (answer := last_answer(shape)) is None:
            return
        text, calls_tool = answer
        self.rows["all"] += 1
        if calls_tool:
            self.rows["tool_call"] += 1
        elif _is_json(text):
            self.rows["json"] += 1
        else:
            self.rows["number"] += _FINAL_NUMBER.search(text[-80:]) is not None
            self.rows["exact_match"] += len(text) <= _SHORT_CHARACTERS
            if text and len(text) <= _LABEL_CHARACTERS and "\n" not in text:
                self._count_label(text, 1)

    def add(self, later: "AnswerShapes") -> None:
        self.rows.update(later.rows)
        for label, rows in later.labels.items():
            self._count_label(label, rows)

    def _count_label(self, label: str, rows: int) -> None:
        if label in self.labels or len(self.labels) <= MOST_LABELS:
            self.labels[label] += rows

    def metrics(self) -> list[str]:
        """None for free text, of which one reference says little, and which is dear to generate."""
        if not (rows := self.rows["all"]):
            return []
        if self.rows["tool_call"] >= 0.2 * rows:
            return ["tool_call"]
        if self._are_labels():
            return ["accuracy", "macro_f1"]
        return [name for name in ("json", "number", "exact_match") if self.rows[name] >= 0.9 * rows][:1]

    def label_set(self, metrics: list[str]) -> list[str]:
        """Commonest first. Empty unless one of `metrics` needs it."""
        if not (needing := [name for name in metrics if name in ("accuracy", "macro_f1")]):
            return []
        if not self._could_be_labels():
            raise UserError(
                f"{needing[0]} needs answers that are one of at most {MOST_LABELS:,} labels, each a line of up to "
                f"{_LABEL_CHARACTERS} characters. Use exact_match for these."
            )
        return sorted(self.labels, key=lambda label: (-self.labels[label], label))

    def _could_be_labels(self) -> bool:
        return 0 < len(self.labels) <= MOST_LABELS and self.labels.total() >= 0.99 * self.rows["all"]

    def _are_labels(self) -> bool:
        """The share of answers seen once estimates how often the next row brings a new one (Good and Turing)."""
        rows, seen_once = self.labels.total(), sum(count == 1 for count in self.labels.values())
        return self._could_be_labels() and 1 < len(self.labels) <= rows / 3 and seen_once <= 0.1 * rows


def _is_json(text: str) -> bool:
    if text.startswith("```"):
        text = text.partition("\n")[2].removesuffix("```").strip()
    if not text.startswith(("{", "[")):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
