"""What does a chat model keep of its answers to everyday questions, with only the model and the file in the spec?

    python -m benchmarks.retention DATA [--models NAME ...] [--tasks voice labels] [--seeds 1] [--no-trl] [--at-once 8]

DATA holds banking77_train.csv, banking77_test.csv, gsm8k_train.jsonl and gsm8k_test.jsonl. Results are kept in --out,
and one that is there is not repeated.
"""

import argparse
import multiprocessing
import re
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.retention.runs import Result, Runs
from benchmarks.retention.tasks import TASKS, Row, general_questions

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
TRL_RATES = (2e-5, 1e-4, 3e-4, 1e-3)
"""The first is its default."""
AS_MUCH = 0.95


def gain(base: Result, results: Sequence[Result]) -> float:
    return fmean(one.score for one in results) - base.score


def trainers(runs: Runs, seeds: range, pool: Executor, *, with_trl: bool) -> dict[str, list[Result]]:
    """TRL's rate goes up until it learns as much as mixtune's defaults do."""
    on, off = (pool.map(partial(runs.mixtune, self_replay=one), seeds) for one in (True, False))
    base = pool.submit(runs.base).result()
    results = {"mixtune": list(on), "`self_replay: false`": list(off)}
    for rate in TRL_RATES if with_trl else ():
        results[f"TRL at {rate:g}"] = theirs = list(pool.map(partial(runs.trl, rate=rate), seeds))
        if gain(base, theirs) >= AS_MUCH * gain(base, results["mixtune"]):
            break
    return results


def print_table(runs: Runs, results: dict[str, list[Result]]) -> None:
    """Means over the seeds."""
    questions, base = general_questions(), runs.base()
    known = [at for at, row in enumerate(questions) if row.is_right(base.answers[at])]
    best = max(gain(base, own) for name, own in results.items() if name != "mixtune")
    print(f"| Trainer | Right of {len(questions)} | Kept | In the client's voice | Task | Of the best gain | Minutes |")
    print("|---" * 7 + "|")
    for name, own in {"the base": [base], **results}.items():
        right = fmean(sum(map(Row.is_right, questions, one.answers)) for one in own)
        kept = fmean(questions[at].is_right(one.answers[at]) for one in own for at in known)
        voiced = fmean(bool(re.search(runs.task.marks, answer)) for one in own for answer in one.answers)
        score, minutes = fmean(one.score for one in own), fmean(one.seconds for one in own) / 60
        task = f"{score:.0%}" if score >= 0 else f"loss {-score:.3f}"
        learned = gain(base, own) / best
        print(f"| {name} | {right:.0f} | {kept:.1%} | {voiced:.1%} | {task} | {learned:.1%} | {minutes:.1f} |")
    rounded = list(map(Row.is_right, questions, runs.rounded_answers()))
    print(f"\nComputed in bf16, the base has {sum(rounded)} right, and keeps {fmean(rounded[at] for at in known):.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-trl", action="store_true")
    parser.add_argument(
        "--at-once", type=int, default=1, help="how many runs share the machine; minutes then mean little"
    )
    parser.add_argument("--out", type=Path, default=Path("out/retention"))
    options = parser.parse_args()
    tables = {
        f"{model}, {name}": Runs(model, TASKS[name](options.data), options.out / Path(model).name / name)
        for model in options.models
        for name in options.tasks
    }
    threads, spawn = max(torch.get_num_threads() // options.at_once, 1), multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(options.at_once, spawn, torch.set_num_threads, (threads,)) as pool,
        ThreadPoolExecutor(options.at_once) as waiters,
    ):
        trained = partial(trainers, seeds=range(options.seeds), pool=pool, with_trl=not options.no_trl)
        for (title, runs), results in zip(tables.items(), waiters.map(trained, tables.values()), strict=True):
            print(f"\n{title}\n")
            print_table(runs, results)


if __name__ == "__main__":
    main()
