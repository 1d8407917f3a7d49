"""Divides a batch among ranks and micro-batches. The loss is a sum, so this decides only speed and memory."""

import heapq
from collections.abc import Sequence

from mixtune_data.batch import Example

# For a token, attention over an example of this length costs about as much as all the other layers.
ATTENTION_PARITY = 16_384


def balance(examples: Sequence[Example], ranks: int, micro_batch_tokens: int) -> list[list[list[Example]]]:
    """The examples as [rank][micro-batch][example], with the same number of micro-batches on each rank.

    A micro-batch holds at most `micro_batch_tokens`, but for a longer example, which is alone in its own.
    An empty micro-batch is a filler.
    """
    shares = _even_groups(examples, ranks)
    count = max(len(_first_fit(share, micro_batch_tokens)) for share in shares)
    return [_pack(share, count, micro_batch_tokens) for share in shares]


def _cost(example: Example) -> float:
    return example.tokens * (1 + example.tokens / ATTENTION_PARITY)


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
