"""Scoring 500 rows of banking77 with mixtune, and with batched `transformers.generate` at its best batch size.

python -m benchmarks.scoring DATA [--model RUN/merged]

Both get the same prompts, limit of tokens, number type and threads, and both times run from text to figures.
"""

import argparse
import csv
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.plain_answers import plain_answers
from mixtune_trainers.answers.questions import Wording
from mixtune_trainers.export.chat import inference_step
from mixtune_trainers.metrics.catalog import score
from mixtune_trainers.metrics.figure import Case
from mixtune_trainers.step.generation import Request, generate
from mixtune_trainers.step.process import tune_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of banking77_test.csv")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64, 128, 250, 500])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    tune_process(args.threads)
    with (args.data / "banking77_test.csv").open(newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), args.rows)
    prompts, labels = [row["text"] for row in rows], [row["category"] for row in rows]

    dtype, device = getattr(torch, args.dtype), "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    plain, own = (AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device) for _ in range(2))
    stops = torch.tensor(plain.generation_config.eos_token_id).flatten().tolist()
    step, wording = inference_step(own, dtype), Wording(tokenizer, chat=True, stops=stops)
    # What a run allows: half as long again as 95% of the references, with their end token, and 8 more.
    limit = (sorted(map(len, tokenizer(labels)["input_ids"]))[len(rows) * 95 // 100] + 1) * 3 // 2 + 8

    def ours(prompts: list[str]) -> list[str]:
        requests = [Request(wording.of_prompt(prompt).tokens, limit) for prompt in prompts]
        made: list[list[int]] = [[] for _ in requests]
        for index, token in generate(step, requests, wording.stops, wording.vocabulary):
            made[index].append(token)
        return [wording.text(tokens, after=request.prompt) for tokens, request in zip(made, requests, strict=True)]

    def timed(name: str, answer: Callable[[list[str]], list[str]]) -> tuple[float, list[str]]:
        answer(prompts[:4])
        started = time.perf_counter()
        answers = answer(prompts)
        accuracy = score(["accuracy", "macro_f1"], [*map(Case, prompts, labels, answers)])["accuracy"].value
        seconds = time.perf_counter() - started
        print(f"{name:32} {seconds:6.1f} s   accuracy {accuracy:.1%}", flush=True)
        return seconds, answers

    print(f"{args.model}, {args.dtype}, {device}: {len(rows)} rows, up to {limit} tokens each")
    seconds, answers = timed("mixtune", ours)
    theirs = partial(plain_answers, plain, tokenizer, limits=[limit] * len(rows))
    best, expected = min(
        timed(f"transformers, {size} a batch", partial(theirs, batch_size=size)) for size in args.batch_sizes
    )
    same = sum(one == other for one, other in zip(answers, expected, strict=True))
    print(f"mixtune is {best / seconds:.2f} times as fast, and {same} of {len(rows)} answers are the same.")


if __name__ == "__main__":
    main()
