"""Layers that carry a state from token to token, such as linear attention, in a pack of several examples.

Their own code cannot start afresh in the middle of a row. So it gets the pack's examples in batches of like length,
padded at the end, where a causal layer does not look. All other layers still work on the pack.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mixtune_trainers.step.packing import Indices, to_device
from mixtune_trainers.step.structure import layers_of

MOST_PADDING = 0.05


class LengthBatches(NamedTuple):
    shapes: list[tuple[int, int]]  # of each batch: examples, length
    rows: Tensor  # for each place in the batches, laid end to end, the pack's row
    places: Tensor  # for each of the pack's rows, a place that has it


def recurrent_modules(model: nn.Module) -> list[nn.Module]:
    """Each kind that transformers has begins with a short convolution over the tokens."""
    children = (child for layer in layers_of(model) for child in layer.children())
    return [child for child in children if any(isinstance(part, nn.Conv1d) for part in child.children())]


def isolate_examples(module: nn.Module) -> None:
    """Afterwards the module keeps examples apart whenever the model is called with `length_batches=`."""
    module.forward = partial(_by_length, module.forward)


def length_batches(examples: Sequence[Indices], device: torch.device) -> LengthBatches:
    """`examples` are the rows of each. A beginning that they share is repeated for each."""
    groups = list(_of_like_length(sorted(examples, key=len, reverse=True)))
    places = np.empty(max(own.max() for own in examples) + 1, np.int64)
    padded, used = [], 0
    for group in groups:
        for own in group:
            places[own] = used + np.arange(len(own))
            padded.append(np.pad(own, (0, len(group[0]) - len(own)), mode="edge"))
            used += len(group[0])
    shapes = [(len(group), len(group[0])) for group in groups]
    return LengthBatches(shapes, *to_device([np.concatenate(padded), places], device))


def _of_like_length(longest_first: Sequence[Indices]) -> Iterator[list[Indices]]:
    group: list[Indices] = []
    tokens = 0
    for own in longest_first:
        if group and tokens + len(own) <= (1 - MOST_PADDING) * len(group[0]) * (len(group) + 1):
            yield group
            group, tokens = [], 0
        group.append(own)
        tokens += len(own)
    yield group


def _by_length(
    forward: Callable[..., Tensor], *args: Any, length_batches: LengthBatches | None = None, **kwargs: Any
) -> Tensor:
    if length_batches is None:
        return forward(*args, **kwargs)
    hidden = args[0] if args else kwargs["hidden_states"]
    shapes, rows, places = length_batches
    # In fp32, because a shared row's gradient is a sum over the examples that have it.
    gathered = hidden[0].float().index_select(0, rows).to(hidden.dtype)
    batches = zip(gathered.split([examples * length for examples, length in shapes]), shapes, strict=True)
    outputs = [forward(batch.unflatten(0, shape)).flatten(0, 1) for batch, shape in batches]
    return torch.cat(outputs).index_select(0, places)[None]
