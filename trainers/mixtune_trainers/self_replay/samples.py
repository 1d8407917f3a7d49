"""The examples from which the adapters' starting directions are found. Pure."""

from collections.abc import Sequence

import numpy as np

from mixtune_data.balance import common_beginning
from mixtune_data.batch import Example
from mixtune_data.plan import DataPlan, SourcePlan
from mixtune_data.self_replay import client_sources, is_supervised

TASK_TOKENS, GENERAL_TOKENS = 1024, 2048
"""Twice as many did no better."""
_MOST_OF_ONE = 256


def direction_sources(plan: DataPlan) -> list[SourcePlan]:
    """None where adapters start at random. The rates for preferences were found with that slower start."""
    if plan.spec.tune.method != "lora" or not is_supervised(plan.spec, plan.sources):
        return []
    return [source for source in client_sources(plan.spec, plan.sources) if not source.streamed]


def sample(examples: Sequence[Example], tokens: int, shared_cost: float) -> list[Example]:
    """The first examples, or their beginnings, that add up to `tokens`. A shared token counts as `shared_cost`."""
    taken: list[Example] = []
    room = float(tokens)
    for at, example in enumerate(examples):
        shared = common_beginning(examples[at - 1].input_ids, example.input_ids) if len(examples) > 1 else 0
        ids = example.input_ids[: shared + _MOST_OF_ONE]
        taken.append(Example(example.source, ids, np.arange(len(ids)) == len(ids) - 1))
        if (room := room - len(ids) + shared * (1 - shared_cost)) <= 0:
            break
    return taken
