"""The estimate of a pass's memory beside a count of the whole pass on fake tensors, and the plans for H100s.

    python -m benchmarks.memory_count             # the models of benchmarks/families.py; some minutes, and no GPU
    python -m benchmarks.memory_count a.json ...  # configs of your own

LoRA on 4,096 tokens in bf16, with a GPU's kernels.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks.families import MODELS
from mixtune.errors import UserError
from mixtune.spec import JobSpec, parse_spec
from mixtune_trainers.models.build import skeleton
from mixtune_trainers.sizing.choose import choose_layout
from mixtune_trainers.sizing.count import count_activations
from mixtune_trainers.sizing.devices import GIB, described
from mixtune_trainers.sizing.fake import FakeStep, Tally
from mixtune_trainers.step.check import check_shortcuts

TOKENS = 4096


def compared(spec: JobSpec) -> list[str]:
    model = skeleton(spec.model, spec.tune)
    activations, cells = count_activations(model, "gpu", flash=True), []
    for checkpointing in (False, True):
        tally = Tally()
        FakeStep(model, "gpu", check_shortcuts(model).accepted, flash=True, checkpointing=checkpointing).run(
            [TOKENS], tally
        )
        counted = tally.take_peak()
        estimate = activations.peak("gpu", TOKENS, TOKENS, checkpointed=len(activations.saved) * checkpointing)
        cells.append(f"{counted / GIB:.1f} GiB, {estimate / counted - 1:+.0%}")
    return cells


def plan(spec: JobSpec, gpus: int) -> str:
    try:
        sizing = choose_layout(spec, described(f"{gpus}xH100"), gpus)
    except UserError as error:
        return f"needs {re.search(r'It would fit with (.*)[.]', error.message)[1]}"  # type: ignore[index]
    return f"{sizing.memory_bytes / GIB:.0f} GiB: {sizing.layout.describe().partition('bf16, ')[2]}"


def main() -> None:
    transformers.logging.set_verbosity_error()
    configs = {file.stem: json.loads(file.read_text()) for file in map(Path, sys.argv[1:])} or MODELS
    print("| Model | Counted; estimate off by | With checkpointing | On 1 H100 | On 8 |\n|---|---|---|---|---|")
    for name, config in configs.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            train = {"max_length": TOKENS, "batch_examples": 32}
            spec = parse_spec({"model": folder, "sources": [{"name": "rows", "path": "rows.jsonl"}], "train": train})
            print(f"| {name} | {' | '.join([*compared(spec), plan(spec, 1), plan(spec, 8)])} |", flush=True)


if __name__ == "__main__":
    main()
