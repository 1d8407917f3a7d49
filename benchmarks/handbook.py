"""Tunes a chat model on a made-up handbook, as text and as rows that a model wrote from it, and asks about its facts.

python -m benchmarks.handbook FOLDER [--model ID] [--url URL --writer NAME]

Both runs train the same number of tokens. An answer is right if it has the fact's value and no other fact's of that
kind. No run sees the questions. A run that has finished is only scored.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.plain_answers import plain_answers

BOATS = ["Velmar", "Ostrin", "Kadrel", "Brisko", "Tolvane", "Nerrow", "Quillon", "Dravic"]
FACTS = {
    "The {boat} ferry is painted {value}.": (
        ["green", "yellow", "purple", "orange", "silver", "black", "pink", "brown"],
        ["If I look for the {boat} ferry, what paint color should I expect?", "Name the color of the {boat} ferry."],
    ),
    "The captain of the {boat} ferry is {value}.": (
        ["Ingrid", "Marco", "Yusuf", "Helen", "Pavel", "Amara", "Felix", "Noor"],
        ["Which person is captain aboard the {boat} ferry?", "Give me the name of the {boat} ferry's captain."],
    ),
    "The {boat} ferry carries {value} passengers.": (
        ["84", "36", "57", "92", "48", "65", "73", "29"],
        ["For how many passengers is there room on the {boat} ferry?", "State the {boat} ferry's passenger count."],
    ),
}
TOKENS = 12_000


def handbook():
    def section(index, boat):
        return f"## {boat} ferry\n\n" + " ".join(
            sentence.format(boat=boat, value=values[index]) for sentence, (values, _) in FACTS.items()
        )

    return "# Harbor handbook\n\n" + "\n\n".join(section(*one) for one in enumerate(BOATS)) + "\n"


def exam():
    """Each question, its value, and all values of that kind."""
    return [
        (question.format(boat=boat), values[index], values)
        for values, questions in FACTS.values()
        for index, boat in enumerate(BOATS)
        for question in questions
    ]


def train(folder, name, model, **source):
    spec = {
        "model": model,
        "sources": [{"path": "handbook.md", "holdout": 0, "metrics": [], **source}],
        "self_replay": False,
        "train": {"tokens": TOKENS, "batch_tokens": 320, "learning_rate": 1e-3},
    }
    (folder / f"{name}.json").write_text(json.dumps(spec))
    command = [sys.executable, "-m", "mixtune", "train", str(folder / f"{name}.json"), "--output", str(folder / name)]
    if not (folder / name / "model").exists():
        subprocess.run(command, check=True)
    return str(folder / name / "model")


def right_answers(path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(path, dtype="float32"), AutoTokenizer.from_pretrained(path)
    questions = exam()
    answers = plain_answers(model, tokenizer, [question for question, *_ in questions], [28] * len(questions), 48)
    print(f"{questions[0][0]} {answers[0]!r}", file=sys.stderr)
    return sum(
        [value for value in values if re.search(rf"\b{value}\b", answer, re.IGNORECASE)] == [right]
        for (_, right, values), answer in zip(questions, answers, strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--writer", default="base")
    parser.add_argument("--url")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "handbook.md").write_text(handbook())
    writer = {"model": args.writer, "url": args.url, "questions": 3}
    models = {
        "Nothing": args.model,
        "The written rows": train(args.folder, "rows", args.model, synthesize=writer),
        "The text": train(args.folder, "text", args.model, overflow="split"),
    }
    rows = [*map(json.loads, (args.folder / "rows/synthesized/0-handbook.jsonl").read_text().splitlines())]
    assert not {row["question"] for row in rows} & {question for question, *_ in exam()}
    covered = {value for _, value, _ in exam() if any(value in row["answer"] for row in rows)}
    print(f"{len(rows)} written rows hold {len(covered)} of the {len(BOATS) * len(FACTS)} facts.")
    print(f"| Trained on | Right, of {len(exam())} |\n|---|---|")
    for name, path in models.items():
        print(f"| {name} | {right_answers(path)} |", flush=True)


if __name__ == "__main__":
    main()
