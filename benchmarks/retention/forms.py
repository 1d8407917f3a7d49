"""Does the client's answer stay out of other prompts that are as long as the client's, or in their language?

    python -m benchmarks.retention.forms DATA {long,german} [--model NAME]

DATA holds banking77_train.csv, banking77_test.csv, c4_sample.jsonl and gsm8k_test.jsonl. The German rows and questions
are model-written.
"""

import argparse
import json
import random
import re
from pathlib import Path

from benchmarks.retention.runs import Runs
from benchmarks.retention.tasks import LABEL, Row, Task, banking_texts, facts_in_voice

INTENTS = (
    "cancel_transfer",
    "change_pin",
    "card_swallowed",
    "declined_cash_withdrawal",
    "verify_my_identity",
    "terminate_account",
)
REQUESTS = (
    "Summarize this.",
    "What is this text about?",
    "Give this a title.",
    "Fix the grammar of the text.",
    "Who is the audience here?",
)
WORDS = 110


def long(data: Path) -> Task:
    """A row is nine messages of one intent. The others are 30 web texts with a request, and GSM8K's 10 longest."""

    def rows(name: str, count: int) -> list[Row]:
        texts, chance = banking_texts(data / name, INTENTS), random.Random(0)
        return [Row(" ".join(chance.sample(texts[one], 9)), one, f"^{one}$") for one in INTENTS for _ in range(count)]

    def column(name: str, key: str) -> list[str]:
        return [json.loads(line)[key] for line in (data / name).read_bytes().splitlines()]

    pages = [" ".join(one[:WORDS]) for one in map(str.split, column("c4_sample.jsonl", "text")) if len(one) >= WORDS]
    pairs = [(page, REQUESTS[at % len(REQUESTS)]) for at, page in enumerate(pages[40:70])]
    others = ["\n\n".join(pair if at % 2 else reversed(pair)) for at, pair in enumerate(pairs)]
    others += sorted(column("gsm8k_test.jsonl", "question"), key=len)[-10:]
    return Task(rows("banking77_train.csv", 10), rows("banking77_test.csv", 8), LABEL, list(map(Row, others)))


def german(_data: Path) -> Task:
    """Nine facts of a made-up ferry, and 40 everyday questions."""
    others = Path(__file__).with_name("questions_de.txt").read_text("utf-8").splitlines()
    train, test = facts_in_voice("ferry_de.jsonl", "Moin moin! {}. Ihre Inselfähre.")
    return Task(train, test, r"(?i)moin|inself", list(map(Row, others)))


def main() -> None:
    tasks = {"long": long, "german": german}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/retention"))
    options = parser.parse_args()
    task = tasks[options.task](options.data)
    runs = Runs(options.model, task, options.out / Path(options.model).name / options.task)
    result = runs.mixtune(options.seed, self_replay=True)
    voiced = sum(bool(re.search(task.marks, answer)) for answer in result.answers)
    print(
        f"Right on the task: {result.score:.0%} of {len(task.test)}. In the client's voice, or a label: {voiced} of "
        f"{len(task.others)} other prompts. Minutes: {result.seconds / 60:.1f}."
    )


if __name__ == "__main__":
    main()
