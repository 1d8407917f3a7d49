"""The first thing to run on a new kind of GPU: are the step's gradients right, does the memory estimate hold, and how
fast is it? Prints one table, and exits with 1 if a row fails.

    make gpu-check
    make gpu-check ARGS="--only Qwen --output table.md"

Models are random and built from configs, so nothing is downloaded. It needs torch, transformers and peft in mixtune's
versions, and neither Ray nor DeepSpeed. Without a GPU it runs the same procedure on tiny models.
"""

import argparse
import copy
import functools
import gc
import statistics
import sys
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from packaging.requirements import Requirement
from torch import Tensor, nn

from benchmarks.families import MODELS, random_model, two_layers
from mixtune_data.batch import Example
from mixtune_trainers.sizing.activations import Activations
from mixtune_trainers.sizing.count import count_activations
from mixtune_trainers.sizing.fake import Tally
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.kernels import by_torch_compile
from mixtune_trainers.step.shortcuts import NEED_PACKING, Shortcut
from mixtune_trainers.step.step import MicroBatch, Step, StepConfig

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
BF16 = GPU and torch.cuda.is_bf16_supported(including_emulation=False)
DTYPE = torch.bfloat16 if BF16 else torch.float16 if GPU else torch.float32
TOKENS = 4096 if GPU else 1024
TIMED, EXPERTS = "Llama 3.1 8B", "Qwen3 30B-A3B"
MEMORY_TOLERANCE = 0.15
LAST_START_SECONDS = 6.5 * 60

Loss = Callable[[Sequence[Example]], Tensor]
Outcome = tuple[str, str, bool]
"""What was found, what it is held against, and whether that is good."""


@dataclass(frozen=True)
class Check:
    model: str
    what: str
    run: Callable[[], Outcome]


def random_examples(lengths: Sequence[int]) -> list[Example]:
    generator = np.random.default_rng(0)
    return [Example("", generator.integers(3, 380, size=n, dtype=np.int32), np.arange(n) > 0) for n in lengths]


def with_alternatives(example: Example) -> Example:
    """As self-replay's own answers have."""
    return replace(example, alternatives=np.random.default_rng(0).integers(3, 380, (example.loss_tokens, 15), np.int32))


def plain_loss(model: Any, dtype: torch.dtype, examples: Sequence[Example]) -> Tensor:
    losses = []
    for example in examples:
        ids = torch.from_numpy(example.input_ids).long().to(DEVICE)[None]
        labels = ids.masked_fill(~torch.from_numpy(example.loss_mask).to(DEVICE), -100)
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            output = model(input_ids=ids, labels=labels, use_cache=False)
        losses.append(output.loss * example.loss_tokens)
        if example.alternatives is not None:
            scored = output.logits[0, :-1][labels[0, 1:] >= 0].log_softmax(-1, torch.float32)
            losses.append(-scored.gather(1, torch.from_numpy(example.alternatives).long().to(DEVICE)).sum())
    return torch.stack(losses).sum()


def step_loss(step: Step, examples: Sequence[Example]) -> Tensor:
    return -step(MicroBatch(examples, summed=True)).log_probs.sum()


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class Gradients:
    """Against plain transformers in fp32. The step may be twice as far from that as plain transformers in `DTYPE`."""

    def __init__(self, name: str, *, lora: bool, alternatives: bool = False) -> None:
        self.model = random_model(two_layers(name, tiny=not GPU), DEVICE, DTYPE, lora=lora)
        # Longer than a window, two that begin alike, and prompts that are not trained.
        self._examples = random_examples([1100, 17, 190, 185] if GPU else [70, 17, 30, 29])
        self._examples[2].input_ids[:12] = self._examples[0].input_ids[:12]
        self._examples[0].loss_mask[:20] = False
        if alternatives:
            self._examples[2:] = map(with_alternatives, self._examples[2:])
        exact = copy.deepcopy(self.model).float()
        self._expected = self._of(exact, functools.partial(plain_loss, exact, torch.float32))
        self._plain = self._error(self.model, functools.partial(plain_loss, self.model, DTYPE))

    def judge(self, step: Step) -> Outcome:
        error = self._error(step, functools.partial(step_loss, step))
        return f"off by {error:.1e}", f"plain: {self._plain:.1e}", error <= 2 * self._plain + 1e-4

    def _of(self, model: nn.Module, loss: Loss) -> list[Tensor]:
        return list(torch.autograd.grad(loss(self._examples) / 64, trained(model), materialize_grads=True))

    def _error(self, model: nn.Module, loss: Loss) -> float:
        differences = (found - own for found, own in zip(self._of(model, loss), self._expected, strict=True))
        return float(torch.stack([one.norm() for one in differences]).norm() / nn.utils.get_total_norm(self._expected))


gradients = functools.lru_cache(maxsize=1)(Gradients)


def one_shortcut(name: str, shortcut: Shortcut, **settings: Any) -> Outcome:
    reference = gradients(name, lora=True)
    shortcuts = frozenset({shortcut, Shortcut.PACKING} if shortcut in NEED_PACKING else {shortcut})
    return reference.judge(
        Step(copy.deepcopy(reference.model), StepConfig(shortcuts, DTYPE, device=DEVICE, **settings))
    )


def compiled_kernels(name: str) -> Outcome:
    reference = gradients(name, lora=True)
    settings = StepConfig(frozenset(Shortcut), DTYPE, kernels=by_torch_compile(), device=DEVICE)
    return reference.judge(Step(copy.deepcopy(reference.model), settings))


def as_a_run_does(model: nn.Module, **settings: Any) -> Step:
    """Raises if a shortcut is left out that all these families should have."""
    step = build_step(model, dtype=DTYPE, **settings)
    if Shortcut.PACKING not in step.shortcuts or Shortcut.EXPERTS not in step.shortcuts or step.settings.flash != BF16:
        raise RuntimeError(" ".join(step.notices))
    return step


def all_shortcuts(name: str, **settings: bool) -> Outcome:
    reference = gradients(name, **settings)
    return reference.judge(as_a_run_does(copy.deepcopy(reference.model)))


@functools.cache
def counted(name: str) -> Activations:
    empty = random_model(two_layers(name, tiny=not GPU), torch.device("meta"), DTYPE)
    return count_activations(empty, "gpu" if GPU else "cpu", flash=BF16)


def memory(name: str, *, checkpointing: bool) -> Outcome:
    """Of one pass, above the weights and the adapters' gradients."""
    gradients.cache_clear()
    model = random_model(two_layers(name, tiny=not GPU), DEVICE, DTYPE)
    activations = counted(name)
    checkpointed = len(activations.saved) * checkpointing
    estimate = activations.peak(
        "gpu" if GPU else "cpu", TOKENS, TOKENS, checkpointed=checkpointed, width=DTYPE.itemsize
    )
    step, examples = as_a_run_does(model, activation_checkpointing=checkpointing), random_examples([TOKENS])
    step_loss(step, examples).backward()
    if GPU:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step_loss(step, examples).backward()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with Tally() as tally:
            step_loss(step, examples).backward()
        peak = tally.take_peak()
    holds = abs(estimate / peak - 1) <= MEMORY_TOLERANCE if GPU else peak <= estimate * (1 + MEMORY_TOLERANCE)
    return f"{peak / 2**20:,.0f} MiB", f"estimate: {estimate / 2**20:,.0f} MiB", holds


def tokens_per_second(model: nn.Module, loss: Loss) -> float:
    """The median over two optimizer steps of eight sequences, after a short one that warms up."""
    parameters = trained(model)
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)
    speeds = []
    for sequences in (1, 8, 8) if GPU else (1, 1):
        examples, start = random_examples([TOKENS] * sequences), time.perf_counter()
        for example in examples:
            (loss([example]) / TOKENS).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if GPU:
            torch.cuda.synchronize()
        speeds.append(TOKENS * sequences / (time.perf_counter() - start))
    return statistics.median(speeds[1:])


def timed(*, ours: bool, compile: bool = False) -> tuple[float, str]:
    """Each side gets activation checkpointing only if it needs it."""
    torch.backends.cuda.enable_cudnn_sdp(True)  # As torch comes. A step turns it off.
    for checkpointing in (False, True):
        gradients.cache_clear()
        gc.collect()  # A model's layers and their fused functions refer to each other.
        model = random_model(MODELS[TIMED] if GPU else two_layers(TIMED, tiny=True), DEVICE, DTYPE)
        loss: Loss | None = functools.partial(plain_loss, model, DTYPE)
        if ours:
            loss = functools.partial(
                step_loss, as_a_run_does(model, activation_checkpointing=checkpointing, compile=compile)
            )
        elif checkpointing:
            model.activation_checkpointing_enable()
        try:
            speed = tokens_per_second(model, loss)
            return speed, f"{speed:,.0f} tokens/s" + ", checkpointing" * checkpointing
        except torch.OutOfMemoryError:
            if checkpointing:
                raise
        model = loss = None
    raise AssertionError


plain_speed = functools.cache(lambda: timed(ours=False))


def speed(*, compile: bool) -> Outcome:
    (plain, plain_words), (ours, words) = plain_speed(), timed(ours=True, compile=compile)
    return words, f"plain with PEFT: {plain_words}", ours > plain or not GPU


def checks() -> Iterator[Check]:
    """What may take long comes last."""
    bind = functools.partial
    for shortcut in Shortcut:
        name = EXPERTS if shortcut is Shortcut.EXPERTS else TIMED
        yield Check(name, f"gradient: {shortcut.value}", bind(one_shortcut, name, shortcut))
    if BF16:
        yield Check(TIMED, "gradient: flash attention", bind(one_shortcut, TIMED, Shortcut.PACKING, flash=True))
    for name in (TIMED, EXPERTS):
        yield Check(name, "gradient: all shortcuts, full tuning", bind(all_shortcuts, name, lora=False))
    for method, lora in {"full tuning": False, "LoRA": True}.items():
        yield Check(TIMED, f"gradient: self-replay, {method}", bind(all_shortcuts, TIMED, lora=lora, alternatives=True))
    for name in {MODELS[name]["model_type"]: name for name in reversed(MODELS)}.values():
        yield Check(name, "gradient: all shortcuts, LoRA", bind(all_shortcuts, name, lora=True))
        yield Check(name, "memory", bind(memory, name, checkpointing=False))
        yield Check(name, "memory, checkpointing", bind(memory, name, checkpointing=True))
    yield Check(TIMED, "speed", bind(speed, compile=False))
    if GPU:
        yield Check(TIMED, "gradient: compiled kernels", bind(compiled_kernels, TIMED))
        yield Check(TIMED, "speed, compiled kernels", bind(speed, compile=True))


def outcome_of(check: Check, deadline: float) -> tuple[str, str, str]:
    if time.monotonic() > deadline:
        return "no time left; use --only", "", "skipped"
    gc.collect()
    try:
        found, expected, good = check.run()
    except torch.OutOfMemoryError:
        return "too large for this GPU", "", "skipped"
    except Exception as error:  # One broken kernel should not hide the other rows.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".replace("|", "/"), "", "FAILED"
    return found, expected, "ok" if good else "FAILED"


def wrong_versions() -> list[str]:
    """A GPU machine's image often has older ones, and most rows then fail for that alone."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    return [
        f"{one.name} is {version(one.name)}, and mixtune needs {one}."
        for one in map(Requirement, project["dependencies"])
        if one.name in ("torch", "transformers", "peft") and not one.specifier.contains(version(one.name), True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows that have one of these")
    parser.add_argument("--output", type=Path, help="also write the table to this file")
    parser.add_argument("--any-version", action="store_true", help="run with other versions of the libraries too")
    options, deadline = parser.parse_args(), time.monotonic() + LAST_START_SECONDS
    chosen = [
        one for one in checks() if any(word.lower() in f"{one.model} {one.what}".lower() for word in options.only)
    ]
    if not chosen:
        parser.error(f"no row has such a word. The models are: {', '.join(MODELS)}")
    if (wrong := wrong_versions()) and not options.any_version:
        parser.error(f"{' '.join(wrong)} Install those, or give --any-version and expect rows to fail.")
    transformers.logging.set_verbosity_error()
    if GPU:  # The CPU then runs only miniatures, on which many threads spin against any other work for minutes.
        torch.set_num_threads(1)
    lines: list[str] = []

    def add(line: str) -> None:
        print(line, flush=True)
        lines.append(line)
        if options.output:
            options.output.write_text("\n".join(lines) + "\n")

    machine = torch.cuda.get_device_name() if GPU else "No GPU, so tiny models on the CPU"
    add(f"{machine}, {str(DTYPE)[6:]}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    add("| Model | Check | Found | Against | |\n|---|---|---|---|---|")
    for check in chosen:
        add(f"| {check.model} | {check.what} | {' | '.join(outcome_of(check, deadline))} |")
    sys.exit(any(line.endswith("FAILED |") for line in lines))


if __name__ == "__main__":
    main()
