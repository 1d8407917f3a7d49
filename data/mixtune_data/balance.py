"""Divides a batch among ranks and micro-batches. The loss is a sum, so this decides only speed and memory."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mixtune_data.batch import Example

# For a token, attention over an example of this length costs about as much as all the other layers.
ATTENTION_PARITY = 16_384
# Sharing costs a gather of all keys and values in every layer, which a shared BOS token alone would not repay.
MIN_SHARED_TOKENS = 8


def balance(examples: Sequence[Example], ranks: int, micro_batch_tokens: int) -> list[list[list[Example]]]:
    """The examples as [rank][micro-batch][example], with the same number of micro-batches on each rank.

    A micro-batch holds at most `micro_batch_tokens`, but for a longer example, which is alone in its own.
    An empty micro-batch is a filler.
    """
    shares = _even_groups(examples, ranks)
    if all(sum(example.tokens for example in share) <= micro_batch_tokens for share in shares):
        return [[share] * bool(examples) for share in shares]
    count = max(len(_first_fit(share, micro_batch_tokens)) for share in shares)
    return [_pack(share, count, micro_batch_tokens) for share in shares]


def _cost(example: Example) -> float:
    tokens = example.tokens
    return tokens * (1 + tokens / ATTENTION_PARITY)


def _even_groups(examples: Sequence[Example], count: int) -> list[list[Example]]:
    """Longest first, each to the group with the least work so far."""
    groups: list[list[Example]] = [[] for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for example in sorted(examples, key=lambda example: -example.tokens):
        load, index = loads[0]
        groups[index].append(example)
        heapq.heapreplace(loads, (load + _cost(example), index))
    return groups


def _first_fit(longest_first: Sequence[Example], capacity: int) -> list[list[Example]]:
    groups: list[list[Example]] = []
    room: list[int] = []
    for example in longest_first:
        tokens = example.tokens
        index = next((index for index, free in enumerate(room) if free >= tokens), len(groups))
        if index == len(groups):
            groups.append([])
            room.append(capacity)
        groups[index].append(example)
        room[index] -= tokens
    return groups


def _pack(share: Sequence[Example], count: int, capacity: int) -> list[list[Example]]:
    """Even micro-batches where they fit, since sharded ranks wait for each other in every one; else tight ones."""
    even = _even_groups(share, count)
    if all(len(group) < 2 or sum(example.tokens for example in group) <= capacity for group in even):
        return even
    tight = _first_fit(share, capacity)
    return tight + [[] for _ in range(count - len(tight))]


def common_beginning(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """The tokens that two sequences need to compute only once."""
    length = min(len(first), len(second))
    common = int(np.flatnonzero(first[:length] != second[:length]).min(initial=length))
    return common if common >= MIN_SHARED_TOKENS else 0


def regroup(parts: Sequence[Sequence[Example]], capacity: int, shared_cost: float) -> list[list[Example]]:
    """Micro-batches in which examples that begin alike lie together. The `parts` follow each other.

    A token that an example shares with the one before it takes `shared_cost` of the room that another takes.
    """
    groups: list[list[Example]] = []
    room = 0.0
    for example in (one for part in parts for one in sorted(part, key=lambda one: _trunk(one).tobytes())):
        shared = common_beginning(_trunk(groups[-1][-1]), _trunk(example)) if groups else 0
        if (cost := example.tokens - shared * (1 - shared_cost)) <= room:
            groups[-1].append(example)
            room -= cost
        else:
            groups.append([example])
            room = capacity - example.tokens
    return groups


def _trunk(example: Example) -> NDArray[np.int32]:
    """The tokens that the step computes in one run: up to the last target, or to where a pair's answers part."""
    end = example.branches[0] if example.branches else np.flatnonzero(example.loss_mask).max(initial=0)
    return example.input_ids[:end]
