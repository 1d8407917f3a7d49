"""Lay examples out in one row of tokens, without padding, and index what each may see and must predict.

In a causal model a token's hidden states depend only on the tokens before it. So a beginning that several examples
have in common (a system prompt, a pair's prompt) needs to be computed once, and what follows an example's last target
not at all. With `trim`, the row leaves both out; the loss and its gradient stay the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixtune_data.balance import common_beginning
from mixtune_data.batch import Example

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Segments:
    """Consecutive runs of queries, each with its run of keys. A run's queries are the last of its keys.

    Its other keys are the first of the run before it.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    query_offsets: Tensor  # int32 [runs + 1]
    key_offsets: Tensor  # int32 [runs + 1]
    key_rows: Tensor | None  # [sum(keys)], the row that each key is; None when no beginning is shared


@dataclass(frozen=True)
class Targets:
    width: int  # the most labels in one place: a target and its alternatives
    rows: Tensor  # [targets], the row whose hidden state makes the prediction
    labels: Tensor  # [targets]
    distinct_rows: Tensor
    originals: Tensor  # the targets that are no alternative
    original_of: Tensor  # [targets], each one's place in `originals`


@dataclass(frozen=True)
class Pack:
    input_ids: Tensor  # [1, rows]
    position_ids: Tensor  # [1, rows]
    segments: Segments
    targets: Targets
    rows: Sequence[Indices]  # for each example, the rows of its tokens
    other_targets: tuple[int, int]  # how many targets other ranks hold, before these and after them


def filler(length: int = 2) -> Example:
    """An example without targets. It runs the whole graph and adds exactly zero to every gradient."""
    return Example("", np.zeros(length, np.int32), np.zeros(length, np.bool_))


def pack_examples(examples: Sequence[Example], device: torch.device, *, trim: bool = False) -> Pack:
    layout = _lay_out(examples or [filler()], trim)
    return _pack(layout, device)


def pack_slice(examples: Sequence[Example], device: torch.device, rank: int, size: int) -> Pack:
    """One rank's equal share of the row and the targets predicted from it, with the segments of the whole row."""
    examples = list(examples or [filler()])
    if missing := -sum(len(example.input_ids) for example in examples) % size:
        examples.append(filler(missing))
    whole = _lay_out(examples, trim=False)
    share = len(whole.tokens) // size
    rows = slice(rank * share, (rank + 1) * share)
    holders = whole.target_rows // share
    mine = holders == rank
    local = replace(
        whole,
        tokens=whole.tokens[rows],
        positions=whole.positions[rows],
        target_rows=whole.target_rows[mine] - rows.start,
        labels=whole.labels[mine],
        is_original=whole.is_original[mine],
        other_targets=(int((holders < rank).sum()), int((holders > rank).sum())),
    )
    return _pack(local, device)


@dataclass(frozen=True)
class _Layout:
    tokens: Indices
    positions: Indices
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    key_rows: Indices
    target_rows: Indices
    labels: Indices
    is_original: NDArray[np.bool_]
    rows: Sequence[Indices]
    other_targets: tuple[int, int] = (0, 0)


def _lay_out(examples: Sequence[Example], trim: bool) -> _Layout:
    predicted = [np.flatnonzero(example.loss_mask[1:]) + 1 for example in examples]
    inputs = [example.input_ids for example in examples]
    order = list(range(len(examples)))
    if trim:
        inputs = [ids[: targets.max(initial=1)] for ids, targets in zip(inputs, predicted, strict=True)]
        # Sorted, each example shares more with the one before it than with any earlier one.
        order.sort(key=lambda index: inputs[index].tobytes())

    rows: dict[int, Indices] = {}
    tokens, positions, key_rows = [], [], []
    used = 0
    for before, index in zip([None, *order], order, strict=False):
        shared = _NONE
        if trim and before is not None:
            shared = rows[before][: common_beginning(inputs[before], inputs[index])]
        own = np.arange(len(shared), len(inputs[index]))
        rows[index] = np.concatenate([shared, own - len(shared) + used])
        used += len(own)
        if len(own):
            tokens.append(inputs[index][own])
            positions.append(own)
            key_rows.append(rows[index])
    labels = [_labels(example, at) for example, at in zip(examples, predicted, strict=True)]
    return _Layout(
        tokens=np.concatenate(tokens, dtype=np.int64),
        positions=np.concatenate(positions),
        queries=tuple(map(len, tokens)),
        keys=tuple(map(len, key_rows)),
        key_rows=np.concatenate(key_rows),
        target_rows=np.concatenate([rows[at][own - 1].repeat(labels[at].shape[1]) for at, own in enumerate(predicted)]),
        labels=np.concatenate([own.ravel() for own in labels], dtype=np.int64),
        is_original=np.concatenate([np.arange(own.size) % own.shape[1] == 0 for own in labels]),
        rows=[rows[index] for index in range(len(examples))],
    )


def _labels(example: Example, targets: Indices) -> NDArray[np.int32]:
    """[targets, 1 + alternatives]"""
    own = example.input_ids[targets, None]
    return own if example.alternatives is None else np.hstack([own, example.alternatives])


_NONE: Indices = np.zeros(0, np.int64)


def to_device(arrays: Sequence[Indices], device: torch.device) -> tuple[Tensor, ...]:
    """In one copy from pinned memory, so that the host does not wait for the device."""
    joined = torch.from_numpy(np.concatenate(arrays))
    if device.type == "cuda":
        joined = joined.pin_memory()
    return tuple(joined.to(device, non_blocking=True).split([len(array) for array in arrays]))


def _pack(layout: _Layout, device: torch.device) -> Pack:
    originals = np.flatnonzero(layout.is_original)
    arrays = [
        layout.tokens,
        layout.positions,
        np.array([0, *accumulate(layout.queries)]),
        np.array([0, *accumulate(layout.keys)]),
        layout.key_rows,
        layout.target_rows,
        layout.labels,
        np.unique(layout.target_rows),
        originals,
        layout.is_original.cumsum() - 1,
    ]
    tokens, positions, query_offsets, key_offsets, key_rows, *targets = to_device(arrays, device)
    width = int(np.diff(originals, append=len(layout.labels)).max(initial=1))
    shares = layout.queries != layout.keys
    segments = Segments(
        layout.queries, layout.keys, query_offsets.int(), key_offsets.int(), key_rows if shares else None
    )
    return Pack(tokens[None], positions[None], segments, Targets(width, *targets), layout.rows, layout.other_targets)
