"""Whole jobs on one GPU, through Ray and DeepSpeed: does each learn what it learns on a CPU in fp32, and can its model
be used? Prints one table, and exits with 1 if a row fails.

    python -m benchmarks.gpu_jobs --at-once 8
    python -m benchmarks.gpu_jobs --only offload --folder out/gpu-jobs

Models are small and random, so nothing is downloaded. `--device cpu` tries the procedure without a GPU.
"""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from filelock import FileLock

from benchmarks.families import random_model, two_layers
from tests.support.models import tiny_tokenizer
from tests.support.runs import Training, write_rows, write_spec
from tests.support.service import ServiceProcess

STEPS, TOLERANCE = 16, 0.1
QUESTION = "What is 3 + 3?"
ON_CPU = ("compute.device=cpu", "compute.precision=fp32")
FULL = ("tune.method=full", "train.learning_rate=1e-3")
OFFLOADED = [("compute.zero_stage=2", "compute.offload=true"), ("compute.zero_stage=3", "compute.offload=true")]
LAYOUTS = [(), ("compute.precision=fp16",), *((f"compute.zero_stage={stage}",) for stage in (1, 2, 3)), *OFFLOADED]

# What is trained, and the layouts in which it is.
JOBS: dict[str, tuple[tuple[str, ...], list[tuple[str, ...]]]] = {
    "LoRA": ((), [*LAYOUTS, ("compute.precision=fp32",), ("compute.activation_checkpointing=true",)]),
    "Full tuning": (FULL, LAYOUTS),
    "4-bit": (("tune.quantize=4bit",), [(), OFFLOADED[1]]),
    "DoRA": (("tune.dora=true",), [()]),
    "Self-replay": (("self_replay={max_drift: 1}",), [(), ("compute.zero_stage=3",)]),
    "DPO": (("sources.0.path=pairs.jsonl",), [()]),
    "KTO, full tuning": (("sources.0.path=votes.jsonl", *FULL), [()]),
    "Qwen3 30B-A3B": (("model=qwen3-moe",), [()]),
    "Qwen3.5 9B": (("model=qwen3-5",), [()]),
    "gpt-oss-20b": (("model=gpt-oss",), [()]),
    "Gemma 3 12B": (("model=gemma3",), [()]),
}
MODELS = {
    "llama": "Llama 3.1 8B",
    "qwen3-moe": "Qwen3 30B-A3B",
    "qwen3-5": "Qwen3.5 9B",
    "gpt-oss": "gpt-oss-20b",
    "gemma3": "Gemma 3 12B",
}

Outcome = tuple[str, bool]


def write_job(folder: Path) -> Path:
    for name, family in MODELS.items():
        shape = two_layers(family, tiny=True) | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
        shape |= {"moe_intermediate_size": 64} if "moe_intermediate_size" in shape else {}
        random_model(shape, torch.device("cpu"), torch.bfloat16, lora=False).save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    sums = [(f"What is {n} + {n % 7}?", f"It is {n + n % 7}.") for n in range(80)]
    write_rows(folder / "sums.jsonl", [{"question": q, "answer": a} for q, a in sums])
    write_rows(folder / "pairs.jsonl", [{"prompt": q, "chosen": a, "rejected": "Who knows?"} for q, a in sums])
    votes = [{"prompt": q, "completion": a if n % 2 else "No.", "label": n % 2 == 1} for n, (q, a) in enumerate(sums)]
    write_rows(folder / "votes.jsonl", votes)
    return write_spec(
        folder / "job.json",
        model="llama",
        sources=[{"path": "sums.jsonl", "holdout": 8}],
        self_replay=False,
        train={"steps": STEPS, "batch_examples": 8, "learning_rate": 3e-3},
        eval={"every": 0.5, "select": "last"},
    )


def left_out(run: Training) -> set[str]:
    return {one.message for one in run.events("notice") if one.message.startswith("Training without")}


def compared(run: Training, reference: Training) -> Outcome:
    """By the largest difference in a step's loss, as a share of the fall in loss."""
    losses, expected = ([step.loss for step in one.steps] for one in (run, reference))
    off = max(abs(a - b) for a, b in zip(losses, expected, strict=True)) / (expected[0] - min(expected))
    lacks = sorted(left_out(run) - left_out(reference))
    restarts = [one.reason for one in run.events("status") if one.status == "restarting"]
    words = " ".join([f"loss {losses[0]:.2f} to {losses[-1]:.2f}, off by {off:.1%}", *lacks, *restarts])
    return words, off <= TOLERANCE and run.digests == reference.digests and not (lacks or restarts)


class Jobs:
    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._spec, self._device = folder, write_job(folder), f"compute.device={device}"
        self._runs: dict[tuple[str, ...], Training] = {}

    def learns_alike(self, job: tuple[str, ...], layout: tuple[str, ...]) -> Outcome:
        return compared(self._trained(*job, self._device, *layout), self._trained(*job, *ON_CPU))

    def goes_on(self) -> Outcome:
        """The CPU's finished run, made longer on both."""
        runs = []
        for name, settings in {"longer": (self._device, "compute.zero_stage=3"), "longer-on-cpu": ON_CPU}.items():
            folder = shutil.copytree(str(self._trained(*ON_CPU).folder), self._folder / name)
            runs.append(self._run(folder, *settings, f"train.steps={2 * STEPS}"))
        return compared(*runs)

    def chats(self) -> Outcome:
        answer = self._command("chat", self._trained(*FULL, self._device).folder, text=QUESTION)
        return repr(answer[:60]), answer.startswith("It is")

    def is_evaluated(self) -> Outcome:
        run, file = self._trained(*FULL, self._device).folder, self._folder / "answers.jsonl"
        self._command("eval", run, "--data", "sums.jsonl", "--predictions", file, "--set", self._device)
        answers = [one for line in file.read_text().splitlines() for one in json.loads(line)["answers"].values()]
        count = sum(one.startswith("It is") for one in answers)
        return f"{count} of {len(answers)} answers begin as trained", count == len(answers) > 0

    def serves(self) -> Outcome:
        with ServiceProcess(self._folder / "home") as service:
            settings = (f"--set={one}" for one in (*FULL, self._device))
            submitted = service.command("submit", self._spec, "--follow", *settings)
            assert submitted.returncode == 0, submitted.stderr
            answer = self._command("chat", f"job:{submitted.stdout.split()[0]}", text=QUESTION, env=service.env)
        return repr(answer[:60]), answer.startswith("It is")

    def _trained(self, *settings: str) -> Training:
        """Once, for all the rows that need it."""
        name = "_".join(settings).replace("compute.", "").replace(" ", "")
        with FileLock(self._folder / f"{name}.lock"):
            if settings not in self._runs:
                self._runs[settings] = self._run(self._folder / name, *settings)
        return self._runs[settings]

    def _run(self, folder: Path, *settings: str) -> Training:
        run = Training(None, self._spec, folder, *settings)
        run.process.wait()
        Path(f"{folder}.log").write_text(run.output)
        assert run.process.returncode == 0, run.output
        return run

    def _command(self, *arguments: object, text: str = "", env: dict[str, str] | None = None) -> str:
        command = [sys.executable, "-m", "mixtune", *map(str, arguments)]
        done = subprocess.run(command, input=text, capture_output=True, text=True, cwd=self._folder, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


def checks(jobs: Jobs) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    yield "The service trains, and its replica answers", jobs.serves
    yield "A CPU's checkpoint goes on under ZeRO-3", jobs.goes_on
    for name, (job, layouts) in JOBS.items():
        for layout in layouts:
            title = ", ".join([name, *layout]).replace("compute.", "")
            yield title, functools.partial(jobs.learns_alike, job, layout)
    yield "mixtune chat", jobs.chats
    yield "mixtune eval", jobs.is_evaluated


def row(name: str, check: Callable[[], Outcome]) -> bool:
    try:
        found, good = check()
    except Exception as error:  # One failed job should not hide the other rows.
        found, good = f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}".replace("|", "/"), False
    print(f"| {name} | {found} | {'ok' if good else 'FAILED'} |", flush=True)
    return good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows that have one of these")
    parser.add_argument("--at-once", type=int, default=1, help="how many jobs share the machine")
    parser.add_argument("--device", default="gpu", choices=["gpu", "cpu"])
    parser.add_argument("--folder", type=Path, help="keep the runs in this new folder")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    os.environ.update(MIXTUNE_THREADS="1", OMP_NUM_THREADS="1", MIXTUNE_SPEEDS=os.devnull)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(options.at_once) as pool:
        jobs = Jobs((options.folder or Path(temporary)).resolve(), options.device)
        chosen = [one for one in checks(jobs) if any(word.lower() in one[0].lower() for word in options.only)]
        print("| Job | Found | |\n|---|---|---|")
        good = list(pool.map(lambda one: row(*one), chosen))
    sys.exit(not (good and all(good)))


if __name__ == "__main__":
    main()
