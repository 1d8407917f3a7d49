"""`mixtune train` beside TRL's SFTTrainer and DPOTrainer, on this CPU.

The two take turns, on the same examples and from the same weights. The first step of a run is not timed. Exits 1 if
the losses or gradient norms disagree, since the speeds are then not of the same work. Where they disagree in bf16,
either may have lost more to rounding, so mixtune is held against one more run of TRL, in fp32.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.peer_trl import Result, Task
from benchmarks.peer_workloads import (
    MODEL,
    PAIR_TOLERANCES,
    RANK,
    TOLERANCES,
    WORKLOADS,
    Workload,
    add_data_option,
    example_flops,
    job_spec,
)
from mixtune.runs.event_log import read_events
from mixtune.runs.events import StepEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune_data.batch import Example
from mixtune_data.batches import local_batches
from mixtune_data.store import load_plan
from mixtune_trainers.models.build import build_model
from mixtune_trainers.sizing.devices import local_devices

console = Console(width=120)


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    tokens: list[int]  # of each step
    flops: list[float]
    ours: list[Result]
    theirs: list[Result]
    commands: list[tuple[float, float]]  # the seconds from start to saved model, of mixtune and of TRL
    exact: Result | None = None  # TRL in fp32

    def rate(self, amounts: Sequence[float], run: Result) -> float:
        timed = slice(1 if len(amounts) > 1 else 0, None)
        return sum(amounts[timed]) / sum(run.seconds[timed])

    def median_rate(self, amounts: Sequence[float], runs: list[Result]) -> float:
        return statistics.median(self.rate(amounts, run) for run in runs)

    def agrees(self, precision: str) -> bool:
        for_loss, for_norm = (PAIR_TOLERANCES if self.workload.data == "pairs" else TOLERANCES)[precision]
        return all(
            np.allclose(ours.losses, theirs.losses, rtol=for_loss, atol=0)
            and np.allclose(ours.grad_norms, theirs.grad_norms, rtol=for_norm, atol=0)
            for ours, theirs in product(self.ours, [self.exact] if self.exact else self.theirs)
        )


def compare(workload: Workload, options: argparse.Namespace, bf16: bool, scratch: Path) -> Comparison:
    steps, runs = (1, 1) if workload.measures_memory else ((options.steps or workload.steps) + 1, options.runs)
    spec = scratch / "job.json"
    spec.write_text(json.dumps(job_spec(workload, options.model, steps, options.data, scratch)))
    ours, theirs, batches, commands = [], [], [], []
    for turn in range(1, runs + 1):
        console.print(f"{workload.name}, turn {turn} of {runs}: mixtune", end="")
        output = scratch / f"run-{turn}"
        our_seconds = run_python(["-m", "mixtune", "train", str(spec), "--output", str(output)])
        folder = RunFolder(Location(str(output)))
        ours.append(our_result(folder))
        if not batches:
            batches = [list(batch.examples) for batch in local_batches(load_plan(folder), folder, None)]
            task = trl_task(workload, folder, batches, options, bf16, scratch)
        console.print(f" {sum(ours[-1].seconds):.1f} s ({where_time_went(folder)}), TRL", end="")
        result, their_seconds = run_trl(task, scratch)
        commands.append((our_seconds, their_seconds))
        theirs.append(result)
        console.print(f" {sum(theirs[-1].seconds):.1f} s")
    config = AutoConfig.from_pretrained(options.model)
    sizes = [[(len(example.input_ids), int(example.loss_mask.sum())) for example in batch] for batch in batches]
    tokens = [sum(length for length, _ in batch) for batch in sizes]
    flops = [sum(example_flops(workload, config, *size) for size in batch) for batch in sizes]
    comparison = Comparison(workload, tokens, flops, ours, theirs, commands)
    if bf16 and not comparison.agrees("bf16"):
        console.print(f"{workload.name}: the curves differ in bf16, so TRL runs in fp32")
        return replace(comparison, exact=run_trl(replace(task, bf16=False), scratch)[0])
    return comparison


def run_trl(task: Task, scratch: Path) -> tuple[Result, float]:
    given, result = scratch / "task.json", scratch / "result.json"
    given.write_text(json.dumps(asdict(task)))
    seconds = run_python(["-m", "benchmarks.peer_trl", str(given), str(result)])
    return Result(**json.loads(result.read_text())), seconds


def run_python(arguments: list[str]) -> float:
    """Returns its seconds. Both trainers get the threads that the ceiling is measured with."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MIXTUNE_THREADS"), str(torch.get_num_threads()))
    env = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"} | threads  # mixtune sets it.
    command, started = [sys.executable, *arguments], time.perf_counter()
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"\npython {' '.join(arguments)} failed:\n{done.stdout[-4000:]}")
    return time.perf_counter() - started


def step_events(folder: RunFolder) -> list[StepEvent]:
    return [event for event in read_events(folder) if isinstance(event, StepEvent)]


def where_time_went(folder: RunFolder) -> str:
    first, *later = step_events(folder)
    timed = later or [first]
    seconds = sum(step.seconds for step in timed)
    computing, waiting = sum(step.compute_seconds for step in timed), sum(step.data_seconds for step in timed)
    return f"{computing / seconds:.1%} computing, {waiting / seconds:.1%} waiting for data"


def our_result(folder: RunFolder) -> Result:
    steps = step_events(folder)
    summary = folder.read_summary()
    assert summary is not None
    return Result(
        losses=[np.nan if step.loss is None else step.loss for step in steps],
        grad_norms=[np.nan if step.grad_norm is None else step.grad_norm for step in steps],
        seconds=[step.seconds for step in steps],
        peak_memory_bytes=summary.peak_memory_bytes,
    )


def trl_task(
    workload: Workload,
    folder: RunFolder,
    batches: list[list[Example]],
    options: argparse.Namespace,
    bf16: bool,
    scratch: Path,
) -> Task:
    spec = folder.read_spec()
    adapters = None
    if workload.method == "lora":
        adapters = str(scratch / "adapters.safetensors")
        model = build_model(spec.model, spec.tune, dtype=torch.bfloat16, device="cpu", seed=spec.seed)
        save_file({name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}, adapters)
    steps = [[trl_row(example) for example in batch] for batch in batches]
    layout = min(options.trl_batch, workload.batch_examples)
    return Task(options.model, steps, adapters, RANK, spec.learning_rate, bf16, workload.measures_memory, layout)


def trl_row(example: Example) -> dict[str, list[int]]:
    if not example.branches:
        ids = example.input_ids
        return {"input_ids": ids.tolist(), "labels": np.where(example.loss_mask, ids, -100).tolist()}
    chosen, rejected = (one.input_ids[one.loss_mask].tolist() for one in example.sequences())
    prompt = example.input_ids[: example.branches[0] + 1].tolist()
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}


def matmul_rate(dtype: torch.dtype) -> float:
    """FLOPs a second of the fastest of 20 large products."""
    matrix = torch.randn(2048, 2048).to(dtype)
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds)


def first_layers(model: str, count: int, folder: Path) -> str:
    AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=count).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def curves(comparison: Comparison) -> Table:
    workload, runs = comparison.workload, {"mixtune": comparison.ours[0], "TRL": comparison.theirs[0]}
    if comparison.exact:
        runs["TRL in fp32"] = comparison.exact
    headers = ("step", "tokens", *(f"{figure}, {name}" for figure in ("loss", "gradient norm") for name in runs))
    mine, other = np.median(comparison.commands, axis=0)
    caption = f"From start to saved model: mixtune {mine:.0f} s, TRL {other:.0f} s, {other / mine:.2f} times as long."
    table = Table(*headers, title=f"{workload.name}: {workload.title}", title_justify="left", caption=caption)
    columns = (comparison.tokens, *(run.losses for run in runs.values()), *(run.grad_norms for run in runs.values()))
    for step, (tokens, *figures) in enumerate(zip(*columns, strict=True), 1):
        table.add_row(str(step), str(tokens), *(f"{figure:.5f}" for figure in figures))
    return table


def overview(comparisons: list[Comparison], bf16: bool, ceiling: float) -> Table:
    headers = ("", "trainer", "tokens/s", "each run", "rows/s", "of the ceiling", "peak GiB", "mixtune / TRL", "aim")
    table = Table(*headers, title="Medians", title_justify="left")
    for one in comparisons:
        sides = {"mixtune": one.ours, "TRL": one.theirs}
        speeds = {name: one.median_rate(one.tokens, runs) for name, runs in sides.items()}
        peaks = {name: statistics.median(run.peak_memory_bytes for run in runs) for name, runs in sides.items()}
        for name, runs in sides.items():
            table.add_row(
                one.workload.name,
                name,
                f"{speeds[name]:.0f}",
                ", ".join(f"{one.rate(one.tokens, run):.0f}" for run in runs),
                f"{one.median_rate([one.workload.batch_examples] * len(one.tokens), runs):.2f}",
                "" if one.workload.data in ("pairs", "shared") else f"{one.median_rate(one.flops, runs) / ceiling:.0%}",
                f"{peaks[name] / 2**30:.2f}",
                *(judge(one.workload, speeds, peaks, bf16) if name == "mixtune" else ()),
                end_section=name == "TRL",
            )
    return table


def judge(workload: Workload, speeds: dict[str, float], peaks: dict[str, float], bf16: bool) -> tuple[str, str]:
    aim = workload.aim_with_bf16 if bf16 else workload.aim_without
    if workload.measures_memory:
        share = peaks["mixtune"] / peaks["TRL"]
        return f"{share:.2f} of the memory", f"{aim}: {'met' if share <= aim else 'missed'}"
    times = speeds["mixtune"] / speeds["TRL"]
    return f"{times:.2f} times the speed", f"{aim}: {'met' if times >= aim else 'missed'}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = "; ".join(f"{name}: {workload.title}" for name, workload in WORKLOADS.items()).replace("%", "%%")
    parser.add_argument("workloads", nargs="*", default=["all"], help=f"all unless given. {names}")
    parser.add_argument("--runs", type=int, default=3, help="of each trainer (3); W4, which measures memory, has one")
    parser.add_argument("--steps", type=int, help="timed steps a run (from 2 to 24, by the workload)")
    parser.add_argument("--model", default=MODEL, help="a Llama-shaped model")
    parser.add_argument("--layers", type=int, help="keep only this many layers, for a quick look")
    parser.add_argument("--trl-batch", type=int, default=1, choices=(1, 2, 4, 8), help="TRL's examples a pass (1)")
    add_data_option(parser)
    options = parser.parse_args()
    if options.workloads == ["all"]:
        options.workloads = list(WORKLOADS)
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {min(unknown)}; choose from {', '.join(WORKLOADS)} or all")
    return options


def main() -> None:
    options = parse_options()
    cpu = local_devices("cpu")
    precision = "bf16" if cpu.bf16 else "fp32"
    dtype = torch.bfloat16 if cpu.bf16 else torch.float32
    comparisons, rates = [], [matmul_rate(dtype)]
    with tempfile.TemporaryDirectory() as scratch:
        if options.layers:
            options.model = first_layers(options.model, options.layers, Path(scratch, "model"))
        for name in options.workloads:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                comparisons.append(compare(WORKLOADS[name], options, cpu.bf16, Path(folder)))
            rates.append(matmul_rate(dtype))
            console.print(curves(comparisons[-1]))
    console.print(overview(comparisons, cpu.bf16, max(rates)))
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    machine = f"{name}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    console.print(f"{machine}. The ceiling is {max(rates) / 1e9:.0f} GFLOP/s in {precision}.", markup=False)
    if differing := [one.workload.name for one in comparisons if not one.agrees(precision)]:
        sys.exit(f"The two trainers' curves disagree on {', '.join(differing)}.")
    in_fp32 = ", ".join(one.workload.name for one in comparisons if one.exact)
    which = f" On {in_fp32} that is with TRL in fp32, and not in bf16." if in_fp32 else ""
    console.print(f"The losses and gradient norms of the two trainers agree in every run.{which}")


if __name__ == "__main__":
    main()
