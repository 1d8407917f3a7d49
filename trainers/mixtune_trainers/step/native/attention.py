"""Causal attention over a pack through `attention.cpp`, which keeps one number for each query and head."""

import functools
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixtune_trainers.step.native.library import Argument, Library
from mixtune_trainers.step.packing import Segments

# A long example is divided among threads. Each part has its own sum for every key's gradient, so they are few.
_PAIRS_A_PART, _MOST_PARTS = 2**18, 4


def attend(
    library: Library, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor | None:
    """query: [rows, heads, dim]; key, value: [rows, kv_heads, dim]. None for tensors that the kernel cannot take."""
    if not library.takes(query, key, value) or query.shape[2] % 2 or value.shape[2] % 2:
        return None
    inputs = query.contiguous(), key.contiguous(), value.contiguous()
    output: Tensor = _Attention.apply(*inputs, library, segments, float(scale))  # type: ignore[no-untyped-call]
    return output


class _Shares(NamedTuple):
    table: Tensor  # a `Share` of attention.cpp in each row, the largest first
    keys: int  # of all shares


@functools.lru_cache(maxsize=2)
def _shares(queries: tuple[int, ...], keys: tuple[int, ...]) -> _Shares:
    """Every layer asks for the same."""
    shares, all_keys = [], 0
    runs = zip(accumulate(queries, initial=0), queries, accumulate(keys, initial=0), keys, strict=False)
    for first_query, own_queries, first_key, own_keys in runs:
        parts = min(1 + own_queries * (own_keys - own_queries // 2) // _PAIRS_A_PART, _MOST_PARTS)
        for part in range(parts):
            shares.append((first_query, own_queries, first_key, own_keys, part, parts, all_keys))
            all_keys += own_keys
    return _Shares(torch.tensor(sorted(shares, key=lambda one: -one[1] * one[3] / one[5])), all_keys)


def layout_of(segments: Segments, heads: int, kv_heads: int, dim: int, value_dim: int) -> tuple[list[Argument], int]:
    """The arguments that each function of attention.cpp begins with, and the number of keys of all shares."""
    assert heads % kv_heads == 0
    table, all_keys = _shares(segments.queries, segments.keys)
    return [table, [len(table), kv_heads, heads // kv_heads, dim, value_dim], segments.key_rows], all_keys


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, library: Library, segments: Segments, scale: float
    ) -> Tensor:
        assert key.shape == (*value.shape[:2], query.shape[2])
        assert len(query) == len(value) == sum(segments.queries)
        layout, all_keys = layout_of(segments, query.shape[1], key.shape[1], key.shape[2], value.shape[2])
        output = query.new_empty(*query.shape[:2], value.shape[2])
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        library.call("attend", query.dtype, *layout, query, key, value, output, lse, scale)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.library, ctx.layout, ctx.all_keys, ctx.scale = library, layout, all_keys, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        layout, all_keys = ctx.layout, ctx.all_keys
        grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))
        sums = [lse.new_empty(one.shape[1], all_keys, one.shape[2]) for one in (key, value)]
        saved = query, key, value, output, lse, grads[0].contiguous()
        ctx.library.call("attend_backward", query.dtype, *layout, *saved, grad_query, *sums, all_keys, ctx.scale)
        for own, grad in zip(sums, (grad_key, grad_value), strict=True):
            ctx.library.call("sum_shares", query.dtype, *layout, own, grad, len(grad), all_keys, grad.shape[2])
        return grad_query, grad_key, grad_value, None, None, None
