"""Causal attention for a pack of many short examples on a CPU, where a product's call costs more than its arithmetic.

Examples of like length are padded to one shape and attend together, so the number of calls does not grow with theirs.
"""

import functools
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixtune_trainers.step.packing import Indices, Segments

_LEAST_EXAMPLES, _MOST_KEYS = 8, 256
_LENGTH_STEP = 16


def suits_batching(segments: Segments) -> bool:
    return len(segments.keys) >= _LEAST_EXAMPLES and max(segments.keys) <= _MOST_KEYS


def batched_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
    """query: [queries, heads, dim]; key, value: [keys, kv_heads, dim]. Returns [queries, heads, value's dim]."""
    padding = _padding(segments.queries, segments.keys)
    query_sizes = [mask.shape[0] * mask.shape[1] for mask in padding.masks]
    key_sizes = [mask.shape[0] * mask.shape[2] for mask in padding.masks]
    queries = (query * scale).index_select(0, torch.tensor(padding.query_rows)).split(query_sizes)
    keys, values = (one.index_select(0, torch.tensor(padding.key_rows)).split(key_sizes) for one in (key, value))
    outputs = [_attend(*group) for group in zip(queries, keys, values, padding.masks, strict=True)]
    return torch.cat(outputs).index_select(0, torch.tensor(padding.output_rows))


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: NDArray[np.float32]) -> Tensor:
    examples, length, width = mask.shape
    kv_heads = key.shape[1]
    # Heads that share keys become rows of one product: [examples, kv_heads, queries * group, dim].
    query = query.view(examples, length, kv_heads, -1, query.shape[2]).transpose(1, 2).flatten(2, 3)
    key, value = (one.view(examples, width, kv_heads, -1).transpose(1, 2) for one in (key, value))
    scores = (query @ key.mT).unflatten(2, (length, -1)) + torch.tensor(mask, dtype=query.dtype)[:, None, :, None]
    attended: Tensor = (scores.softmax(-1).flatten(2, 3) @ value).unflatten(2, (length, -1))
    return attended.transpose(1, 2).reshape(examples * length, -1, value.shape[3])


class _Padding(NamedTuple):
    """The groups lie one after another. An example is padded with its own last row, so no other can spoil it."""

    query_rows: Indices
    key_rows: Indices
    output_rows: Indices
    masks: list[NDArray[np.float32]]  # of each group: [examples, queries, keys], minus infinity where a key is unseen


@functools.lru_cache(maxsize=2)
def _padding(query_counts: tuple[int, ...], key_counts: tuple[int, ...]) -> _Padding:
    """Every layer asks for the same."""
    queries, keys = np.array(query_counts), np.array(key_counts)
    query_starts, key_starts = (np.array([0, *accumulate(counts[:-1])]) for counts in (query_counts, key_counts))
    groups = (queries - 1) // _LENGTH_STEP
    query_rows, key_rows, masks = [], [], []
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)[:, None]
        own_query = np.minimum(np.arange(queries[members].max()), queries[members] - 1)
        own_key = np.arange(keys[members].max())
        query_rows.append((query_starts[members] + own_query).ravel())
        key_rows.append((key_starts[members] + np.minimum(own_key, keys[members] - 1)).ravel())
        last_seen = own_query + (keys - queries)[members]
        masks.append(np.where(own_key <= last_seen[:, :, None], 0, -np.inf).astype(np.float32))
    padded = np.concatenate(query_rows)
    return _Padding(padded, np.concatenate(key_rows), np.unique(padded, return_index=True)[1], masks)
