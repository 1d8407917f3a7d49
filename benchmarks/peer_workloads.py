"""The work that mixtune and TRL are both given, and how much arithmetic it takes."""

import argparse
import json
import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16
LONG_EXAMPLE_TOKENS = 8192
# The largest relative difference of a loss, and of a gradient norm.
TOLERANCES = {"fp32": (1e-4, 1e-3), "bf16": (2e-2, 1e-1)}
# DPO's loss is a difference of sums over hundreds of rounded log-probabilities.
PAIR_TOLERANCES = {"fp32": (1e-3, 1e-2), "bf16": (1e-1, 1.5e-1)}


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    method: Literal["lora", "full"]
    data: Literal["chat", "mix", "long", "pairs", "shared"]
    aim_with_bf16: float
    aim_without: float
    max_length: int = 1024
    batch_examples: int = 8
    steps: int = 2
    """Timed, after one that is not. Memory is measured on a single step."""

    @property
    def measures_memory(self) -> bool:
        """The aim is then a share of TRL's peak memory, and not a multiple of its speed."""
        return self.data == "long"


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("W1", "LoRA, GSM8K as chat", "lora", "chat", 4, 2.3, steps=24),
        Workload("W2", "full tuning, GSM8K as chat", "full", "chat", 3, 1.9, steps=10),
        Workload("W3", "LoRA, 45% GSM8K and 55% C4", "lora", "mix", 2.5, 1.5),
        Workload("W4", "LoRA, one 8,192-token example", "lora", "long", 0.7, 0.7, LONG_EXAMPLE_TOKENS, 1),
        Workload("W5", "DPO with LoRA, on pairs of chat answers", "lora", "pairs", 2, 2, batch_examples=4),
        Workload("W6", "LoRA, 1,000 shared tokens and 100 of each row's own", "lora", "shared", 10, 10, 2048, steps=3),
    )
}


def add_data_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=lambda folder: Path(folder).resolve(),
        default=os.environ.get("MIXTUNE_TEST_DATA") or None,
        help="a folder with gsm8k_train.jsonl, c4_sample.jsonl and dpo_en_demo.json "
        "($MIXTUNE_TEST_DATA, or else data from the Hub)",
    )


def job_spec(workload: Workload, model: str, steps: int, data: Path | None, scratch: Path) -> dict[str, Any]:
    """Everything under `compute` is left to mixtune, but for the checkpointing that W4 prescribes."""
    return {
        "model": model,
        "sources": [source | {"holdout": 0, "shuffle": False} for source in _sources(workload, data, scratch)],
        "tune": {"method": "lora", "rank": RANK, "alpha": 2 * RANK}
        if workload.method == "lora"
        else {"method": "full"},
        "train": {
            "steps": steps,
            "batch_examples": workload.batch_examples,
            "max_length": workload.max_length,
            "schedule": "constant",
            "warmup": 0,
            "weight_decay": 0,
        },
        "eval": {"every": steps},
        "self_replay": False,
        "compute": {"device": "cpu"} | ({"activation_checkpointing": True} if workload.measures_memory else {}),
    }


def _sources(workload: Workload, data: Path | None, scratch: Path) -> list[dict[str, Any]]:
    if workload.data == "long":  # Memory does not depend on what the text says.
        text = scratch / "long.txt"
        text.write_text(" ".join(f"{n} squared is {n * n}." for n in range(LONG_EXAMPLE_TOKENS)))
        return [{"name": "long", "path": str(text), "overflow": "truncate"}]
    if workload.data == "shared":
        return [{"name": "shared", "path": str(_rows_behind_one_prompt(scratch / "shared.jsonl"))}]
    if workload.data == "pairs":
        path = str(data / "dpo_en_demo.json") if data else "hf://datasets/trl-lib/ultrafeedback_binarized"
        return [{"name": "pairs", "path": path, "overflow": "drop"}]
    gsm8k: dict[str, Any] = {"name": "gsm8k", "path": "hf://datasets/openai/gsm8k", "subset": "main"}
    c4: dict[str, Any] = {"name": "c4", "path": "hf://datasets/allenai/c4", "subset": "en"}
    if data is not None:
        gsm8k = {"name": "gsm8k", "path": str(data / "gsm8k_train.jsonl")}
        c4 = {"name": "c4", "path": str(data / "c4_sample.jsonl")}
    return [gsm8k] if workload.data == "chat" else [gsm8k | {"weight": 0.45}, c4 | {"weight": 0.55}]


def _rows_behind_one_prompt(file: Path) -> Path:
    """Each of these words is one token. The chat template adds 8 to the shared beginning, and 8 to each row."""
    chance, words = random.Random(0), ["the", "boat", "leaves", "at", "nine", "from", "north", "and", "back", "we"]

    def turn(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(chance.choices(words, k=tokens))}

    system = turn("system", 992)
    rows = ({"messages": [system, turn("user", 42), turn("assistant", 50)]} for _ in range(128))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def example_flops(workload: Workload, config: Any, tokens: int, targets: int) -> float:
    """Matrix products of one example on its own: forward, backward to the inputs, and to the weights that train."""
    hidden, wide = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    shapes = [(hidden, queries), (hidden, keys), (hidden, keys), (queries, hidden), *[(hidden, wide)] * 3]
    passes = 3 if workload.method == "full" else 2
    layer = passes * sum(rows * columns for rows, columns in shapes)
    if workload.method == "lora":
        layer += 3 * RANK * sum(map(sum, shapes))
    attention = 3 * 2 * queries * (tokens + 1) / 2
    return float(
        2 * (tokens * config.num_hidden_layers * (layer + attention) + targets * passes * hidden * config.vocab_size)
    )
