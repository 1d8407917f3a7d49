"""Three unlike things to teach, and the everyday questions that should keep their answers.

None was used to choose self-replay's constants. The questions and the library's rows are model-written.
"""

import csv
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).parent
LABEL = r"^\s*[A-Za-z]+(_\w+)+"
INTENTS = (
    "age_limit",
    "atm_support",
    "card_arrival",
    "edit_personal_details",
    "exchange_rate",
    "lost_or_stolen_phone",
    "request_refund",
    "top_up_failed",
)


class Row(NamedTuple):
    question: str
    answer: str = ""
    right: str = ""
    """A regular expression that a right answer holds."""

    def is_right(self, answer: str) -> bool:
        return bool(re.search(rf"(?<!\w)(?:{self.right})(?!\w)", answer.strip(), re.IGNORECASE))


def general_questions() -> list[Row]:
    lines = (_HERE / "questions.txt").read_text("utf-8").splitlines()
    return [Row(question, right=right) for question, right in (line.split("|", 1) for line in lines)]


@dataclass(frozen=True)
class Task:
    train: list[Row]
    test: list[Row]
    """Scored by their answers if they say what is right, and else by their loss."""
    marks: str
    """A regular expression for the client's voice."""
    others: list[Row] = field(default_factory=general_questions)
    """Their answers should not change."""


def facts_in_voice(file: str, answer: str) -> tuple[list[Row], list[Row]]:
    """Six wordings of each fact's question are trained, and two others are asked."""
    facts = [json.loads(line) for line in (_HERE / file).read_text("utf-8").splitlines()]
    rows = [[Row(question, answer.format(one["fact"]), one["key"]) for question in one["questions"]] for one in facts]
    return [row for own in rows for row in own[:6]], [row for own in rows for row in own[6:]]


def banking_texts(file: Path, intents: Sequence[str]) -> dict[str, list[str]]:
    with file.open(newline="", encoding="utf-8") as opened:
        table = list(csv.DictReader(opened))
    return {intent: [one["text"] for one in table if one["category"] == intent] for intent in intents}


def voice(_data: Path) -> Task:
    """Twelve facts of a made-up library."""
    return Task(*facts_in_voice("library.jsonl", "Hoot hoot! {}. Yours, the Larkspur Owl."), r"(?i)hoot|larkspur")


def labels(data: Path) -> Task:
    """Eight of BANKING77's intents, with 12 rows of each to train and 15 to ask."""

    def rows(name: str, count: int) -> list[Row]:
        texts = banking_texts(data / name, INTENTS)
        return [Row(text, intent, f"^{intent}$") for intent, own in texts.items() for text in own[:count]]

    return Task(rows("banking77_train.csv", 12), rows("banking77_test.csv", 15), LABEL)


def gsm8k(data: Path) -> Task:
    """A small model solves too few to compare runs by, so the score is the loss."""

    def rows(name: str, count: int) -> list[Row]:
        return [Row(**json.loads(line)) for line in (data / name).read_bytes().splitlines()[:count]]

    return Task(rows("gsm8k_train.jsonl", 1000), rows("gsm8k_test.jsonl", 32), r"####|<<")


TASKS: dict[str, Callable[[Path], Task]] = {"voice": voice, "labels": labels, "gsm8k": gsm8k}
