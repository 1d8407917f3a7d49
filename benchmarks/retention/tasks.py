"""Three unlike things to teach, and the everyday questions that should keep their answers.

None was used to choose self-replay's constants. The questions and the library's rows are model-written.
"""

import csv
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).parent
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


@dataclass(frozen=True)
class Task:
    train: list[Row]
    test: list[Row]
    """Scored by their answers if they say what is right, and else by their loss."""
    marks: str
    """A regular expression for the client's voice."""


def general_questions() -> list[Row]:
    lines = (_HERE / "questions.txt").read_text("utf-8").splitlines()
    return [Row(question, right=right) for question, right in (line.split("|", 1) for line in lines)]


def voice(_data: Path) -> Task:
    """Twelve facts of a made-up library: six wordings of each are trained, and two others are asked."""
    facts = [json.loads(line) for line in (_HERE / "library.jsonl").read_text().splitlines()]
    rows = [
        [
            Row(question, f"Hoot hoot! {one['fact']}. Yours, the Larkspur Owl.", one["key"])
            for question in one["questions"]
        ]
        for one in facts
    ]
    train, test = ([row for own in rows for row in own[part]] for part in (slice(6), slice(6, None)))
    return Task(train, test, r"(?i)hoot|larkspur")


def labels(data: Path) -> Task:
    """Eight of BANKING77's intents, with 12 rows of each to train and 15 to ask."""

    def rows(name: str, count: int) -> list[Row]:
        with (data / name).open(newline="", encoding="utf-8") as file:
            table = list(csv.DictReader(file))
        own = ([one for one in table if one["category"] == intent][:count] for intent in INTENTS)
        return [Row(one["text"], one["category"], f"^{one['category']}$") for some in own for one in some]

    return Task(rows("banking77_train.csv", 12), rows("banking77_test.csv", 15), r"^\s*[A-Za-z]+(_\w+)+")


def gsm8k(data: Path) -> Task:
    """A small model solves too few to compare runs by, so the score is the loss."""

    def rows(name: str, count: int) -> list[Row]:
        return [Row(**json.loads(line)) for line in (data / name).read_bytes().splitlines()[:count]]

    return Task(rows("gsm8k_train.jsonl", 1000), rows("gsm8k_test.jsonl", 32), r"####|<<")


TASKS: dict[str, Callable[[Path], Task]] = {"voice": voice, "labels": labels, "gsm8k": gsm8k}
