"""Internal: how large a spec and each of its numbers may be, for the command line and the service alike.

The limits apply to what is handed in. A value that a run or a job already has stays readable whatever they become.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mixtune.errors import UserError
from mixtune.spec.keys import join_key

MAX_BYTES = 1 << 20
MAX_VALUES = 25_000
"""Like the bytes, counted with every YAML alias written out."""
MAX_DEPTH = 32
MAX_DIGITS = 40

MOST_ENTRIES = {
    "sources": 500,
    "sources[].answer_markers": 100,
    "mix.schedule": 1_000,
    "model.new_tokens": 10_000,
    "tune.targets": 2_000,
    "tune.also_train": 2_000,
    "tune.freeze": 2_000,
}

LARGEST = {
    "sources[].weight": 10**15,
    "sources[].min_chars": 10**9,
    "sources[].wait_for_rows": 10**12,
    "sources[].limit": 10**9,
    "sources[].holdout": 10**9,
    "sources[].beta": 100,
    "mix.schedule[].weights": 10**15,
    "tune.rank": 16_384,
    "tune.alpha": 10**6,
    "train.epochs": 10**6,
    "train.steps": 10**9,
    "train.tokens": 10**15,
    "train.max_length": 2**24,
    "train.batch_tokens": 2**26,
    "train.batch_examples": 2**20,
    "train.learning_rate": 1,
    "train.min_learning_rate": 1,
    "train.warmup": 10**9,
    "train.weight_decay": 100,
    "train.eps": 1,
    "train.max_grad_norm": 10**12,
    "eval.every": 10**9,
    "eval.patience": 10**9,
    "eval.rows": 10**9,
    "eval.judge.rows": 10**9,
    "checkpoints.every": 10**9,
    "checkpoints.keep": 10**9,
    "compute.workers": 16_384,
    "compute.micro_batch_tokens": 2**26,
    "compute.sequence_parallel": 1_024,
    "compute.max_restarts": 10**6,
    "compute.max_hours": 10**6,
}
"""For the numbers whose meaning sets no upper bound."""


def check_limits(settings: Mapping[str, Any], earlier: Mapping[str, Any]) -> None:
    """Refuses the values of a valid spec that are out of range, unless `earlier` has the same."""
    accepted = dict(_excesses(earlier))
    found = [UserError(f"{key} {excess}", key) for key, excess in _excesses(settings) if accepted.get(key) != excess]
    if found:
        raise UserError.of_all(found)


def _excesses(value: Any, at: tuple[str | int, ...] = ()) -> Iterator[tuple[str, str]]:
    key = join_key(at)
    kind = re.sub(r"\[\d+\]", "[]", key)
    if kind in LARGEST:
        values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        largest = max((number for number in values if isinstance(number, int | float)), default=0)
        if largest > LARGEST[kind]:
            shown = f"{largest:,.16g}" if largest < 10**MAX_DIGITS else f"over {MAX_DIGITS} digits"
            yield key, f"should be at most {LARGEST[kind]:,}, not {shown}."
    elif isinstance(value, list) and len(value) > MOST_ENTRIES.get(kind, len(value)):
        advice = " One source can name a folder or a glob of many files." if kind == "sources" else ""
        yield key, f"should have at most {MOST_ENTRIES[kind]:,} entries, not {len(value):,}.{advice}"
    elif isinstance(value, dict | list):
        for part, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _excesses(inner, (*at, part))
