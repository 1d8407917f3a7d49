"""Each worker's peak memory while a model of 500M parameters is loaded, trained and saved under ZeRO-3.

    python -m benchmarks.zero3_memory [--method full] [--workers 1 2 4]

Full tuning needs about 14 GB of memory and 7 GB of disk. Exits 1 if the estimate is off by more than a quarter.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from benchmarks.workers import job, on_workers, random_example, save_random_model
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec
from mixtune_trainers.checkpoints.shards import write_shard
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.sizing.choose import choose_layout
from mixtune_trainers.sizing.devices import GIB
from mixtune_trainers.sizing.layout import Devices, Layout

LLAMA = {
    "hidden_size": 1280,
    "intermediate_size": 3584,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}


def load_train_save(spec: JobSpec, layout: Layout, steps: int, folder: Path) -> tuple[int, int]:
    """This worker's peak after loading, and at the end."""
    engine = Engine(spec, layout)
    loaded = engine.peak_memory_bytes()
    example = random_example(spec.train.max_length or 0, dist.get_rank())
    for step in range(1, steps + 1):
        engine.train_step(step, [[example]], example.loss_tokens * layout.workers, 1e-5)
    write_shard(engine.snapshot(), Location(folder))
    return loaded, engine.peak_memory_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", choices=["lora", "full"], default="lora")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--zero-stage", type=int, default=3)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32, help="of each worker's one example")
    parser.add_argument("--memory", type=float, default=16, help="GB that the layout is chosen for")
    options = parser.parse_args()

    devices = Devices("cpu", 1, int(options.memory * GIB), False, "CPU")
    errors = []
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        on_workers(1, save_random_model, model, "llama", LLAMA | {"num_hidden_layers": options.layers})
        print("workers  parameters  after loading  peak of a worker  estimate  error  layout")
        for workers in options.workers:
            train = {"max_length": options.tokens, "batch_examples": workers}
            compute = {"zero_stage": options.zero_stage, "micro_batch_tokens": options.tokens}
            spec = job(model, tune={"method": options.method}, train=train, compute=compute)
            sizing = choose_layout(spec, devices, workers)
            with tempfile.TemporaryDirectory() as checkpoint:
                peaks = on_workers(workers, load_train_save, spec, sizing.layout, options.steps, Path(checkpoint))
            loaded, peak = map(max, zip(*peaks, strict=True))
            errors.append(sizing.memory_bytes / peak - 1)
            print(
                f"{workers:7}  {(sizing.trainable_parameters + sizing.frozen_parameters) / 1e6:9.0f}M"
                f"  {loaded / GIB:10.2f} GB  {peak / GIB:13.2f} GB  {sizing.memory_bytes / GIB:5.2f} GB"
                f"  {errors[-1]:+5.0%}  {sizing.layout.describe()}",
                flush=True,
            )
    sys.exit(max(map(abs, errors)) > 0.25)


if __name__ == "__main__":
    main()
