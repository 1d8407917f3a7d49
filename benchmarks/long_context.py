"""How the memory of one training step of a tiny DeepSeek-V4 grows with the length of its example.

    python -m benchmarks.long_context [--stock]

Activation memory is the most that torch holds during the step, above what it held before, from torch's profiler.
Exits 1 if four times the tokens take more than five times the memory.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

from benchmarks.workers import job, on_workers, random_example, save_random_model
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.sizing.layout import Layout

LENGTHS = (2048, 8192)
DEEPSEEK_V4 = {
    "vocab_size": 512,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["moe"] * 3,
    "num_attention_heads": 4,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "index_n_heads": 4,
    "index_head_dim": 16,
    "index_topk": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}


def peak_bytes(action: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    assert profiler.profiler is not None
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns()))))


def through_the_engine(model: Path, workers: int) -> list[int]:
    spec = job(model, tune={"method": "full", "freeze": ["experts", "router"]})
    engine = Engine(spec, Layout(workers, "cpu", "fp32", 0, "none", max(LENGTHS), True, False, workers))
    return [peak_bytes(partial(engine.train_step, 1, [[random_example(n)]], n - 1, 1e-5)) for n in LENGTHS]


def stock(folder: Path) -> list[int]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    model.gradient_checkpointing_enable()

    def step(tokens: int) -> None:
        ids = torch.from_numpy(random_example(tokens).input_ids).long()[None]
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    return [peak_bytes(partial(step, tokens)) for tokens in LENGTHS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stock", action="store_true", help="also transformers' own attention, which needs 8 GB")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        model = Path(name)
        save_random_model(model, "deepseek_v4", DEEPSEEK_V4)
        peaks = {f"mixtune, sequence_parallel {n}": on_workers(n, through_the_engine, model, n)[-1] for n in (1, 2)}
        linear = all(long <= 5 * short for short, long in peaks.values())
        if options.stock:
            peaks["transformers"] = on_workers(1, stock, model)[0]
    print(f"{'MB of activations a worker':30}{LENGTHS[0]:>8,}{LENGTHS[1]:>8,}  growth")
    for title, (short, long) in peaks.items():
        print(f"{title:30}{short / 2**20:8,.0f}{long / 2**20:8,.0f}  {long / short:5.1f}x")
    sys.exit(not linear)


if __name__ == "__main__":
    main()
