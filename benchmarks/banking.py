"""Trains on banking77 with default settings, then checks the run's figures with scikit-learn and plain transformers.

python -m benchmarks.banking DATA RUN

A run that has finished is only checked.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from sklearn.metrics import accuracy_score, f1_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.plain_answers import plain_answers

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Rows = list[dict[str, Any]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of banking77_train.csv and banking77_test.csv")
    parser.add_argument("run", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    if not (args.run / "predictions.jsonl").exists():
        train(args.model, args.data.resolve(), args.run)
    summary = json.loads((args.run / "summary.json").read_text())
    lines = (args.run / "predictions.jsonl").read_bytes().splitlines()
    rows = [row for row in map(json.loads, lines) if row["source"] == "banking77"]
    print(summary["verdict"])
    print(f"{summary['steps']} steps and {summary['tokens']:,} tokens took {summary['seconds']:.0f} s.")
    check_figures(summary["sources"]["banking77"]["metrics"], rows)
    check_answers(args.run, rows)


def train(model: str, data: Path, run: Path) -> None:
    files = {"path": str(data / "banking77_train.csv"), "eval_path": str(data / "banking77_test.csv")}
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "banking77.json")
        spec.write_text(json.dumps({"model": model, "sources": [{"name": "banking77", **files}]}))
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "mixtune", "train", str(spec), "--output", str(run)], check=True)
    print(f"The command took {time.monotonic() - started:.0f} s.")


def check_figures(metrics: dict[str, Any], rows: Rows) -> None:
    """From the raw text of the answers, with none of mixtune's rules for reading a label."""
    right = [row["reference"].strip() for row in rows]
    for side, key in (("before", "base"), ("after", "tuned")):
        given = [row[key].strip() for row in rows]
        macro_f1 = f1_score(right, given, labels=sorted(set(right)), average="macro", zero_division=0)
        for name, theirs in (("accuracy", accuracy_score(right, given)), ("macro_f1", macro_f1)):
            ours, count = metrics[name][side], metrics[name]["rows"]
            print(f"{name} {side}: {ours:.6f} on {count:,} rows; scikit-learn {theirs:.6f} on {len(rows):,}")


def check_answers(run: Path, rows: Rows) -> None:
    """Rounding can flip a near tie, so for each answer that differs it prints how near the two tokens were."""
    dtype = _DTYPES[json.loads((run / "spec.json").read_text())["compute"]["precision"]]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    model = AutoModelForCausalLM.from_pretrained(run / "model", dtype=dtype).to(device)
    limits = [row["max_new_tokens"] for row in rows]
    answers = plain_answers(model, tokenizer, [row["prompt"] for row in rows], limits, batch_size=64)
    accuracy = accuracy_score([row["reference"].strip() for row in rows], [answer.strip() for answer in answers])
    others = [(row, answer) for row, answer in zip(rows, answers, strict=True) if answer != row["tuned"]]
    print(f"transformers in {dtype} has accuracy {accuracy:.6f}; {len(others)} of {len(rows):,} answers differ.")
    if others:
        gaps = sorted(_gap(model.float(), tokenizer, row["prompt"], row["tuned"], answer) for row, answer in others)
        print(f"In float32 their first unlike tokens are {gaps[len(gaps) // 2]:.3f} apart in log-probability", end=" ")
        print(f"at the median, and {gaps[-1]:.3f} at most.")


@torch.inference_mode()
def _gap(model: Any, tokenizer: Any, prompt: str, *answers: str) -> float:
    asked = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    one, other = ([*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in answers)
    at = next(index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    logits = model(torch.tensor([[*asked["input_ids"], *one[:at]]], device=model.device)).logits[0, -1]
    return abs(float(logits[one[at]] - logits[other[at]]))


if __name__ == "__main__":
    main()
