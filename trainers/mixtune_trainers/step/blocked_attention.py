"""Causal attention over packed examples as batched matrix products, one block of queries at a time.

A block meets only the keys that it can see, so little of the masked triangle is computed. For short examples the
probabilities are kept for the backward pass; for long ones they are made again, and memory stays linear in the length.
It runs on any device, and supports sliding windows, capped scores and sinks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixtune_trainers.step.packing import Segments

# Probabilities of examples up to this long are kept: they then take less memory than the layer's other activations.
KEEP_UP_TO = 1024
CPU_BLOCK = 64
CPU_HALF_BLOCK = 128  # A product in bf16 is quicker, and its call slower.
GPU_BLOCK = 512


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None  # how many keys a query sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value


def blocked_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """query: [queries, heads, dim]; key, value: [keys, kv_heads, dim]. Returns [queries, heads, value's dim]."""
    size = (CPU_BLOCK if query.dtype == torch.float32 else CPU_HALF_BLOCK) if query.is_cpu else GPU_BLOCK
    blocks = list(_blocks(segments, size, scoring.window))
    keep = torch.is_grad_enabled() and query.is_cpu and scoring.softcap is None
    output: Tensor = _BlockedAttention.apply(query, key, value, scoring.sinks, blocks, scoring, keep)  # type: ignore[no-untyped-call]
    return output


class _Block(NamedTuple):
    queries: slice
    keys: slice
    short: bool


def _blocks(segments: Segments, size: int, window: int | None) -> Iterator[_Block]:
    query_start = key_start = 0
    for queries, keys in zip(segments.queries, segments.keys, strict=True):
        shared = keys - queries
        for first in range(0, queries, size):
            end = min(first + size, queries)
            oldest = max(0, shared + first + 1 - window) if window else 0
            yield _Block(
                slice(query_start + first, query_start + end),
                slice(key_start + oldest, key_start + shared + end),
                short=keys <= KEEP_UP_TO,
            )
        query_start += queries
        key_start += keys


def _future(blocks: list[_Block], like: Tensor) -> Tensor:
    """[query, 1, key]: minus infinity where the key comes after the query."""
    size = max(block.queries.stop - block.queries.start for block in blocks)
    return like.new_full((size, size), -torch.inf).triu_(1)[:, None]


def _probabilities(query: Tensor, key: Tensor, scoring: Scoring, future: Tensor) -> tuple[Tensor, Tensor | None]:
    """query: [kv_heads, queries, group, dim], scaled. Also returns the tanh of capped scores, for their gradient."""
    kv_heads, queries, group, _ = query.shape
    keys = key.shape[1]
    scores = torch.bmm(query.flatten(1, 2), key.mT)
    tanh = None
    if scoring.softcap:
        tanh = scores.div_(scoring.softcap).tanh_()
        scores = tanh * scoring.softcap
    by_query = scores.view(kv_heads, queries, group, keys)
    by_query[..., -queries:].add_(future[:queries, :, :queries])
    if scoring.window and (expired := keys - scoring.window) > 0:
        # The last query has lost sight of `expired` keys, and each query before it of one fewer.
        past = torch.ones(expired, expired, dtype=torch.bool, device=scores.device).tril()
        by_query[:, -expired:, :, :expired].masked_fill_(past[:, None], -torch.inf)
    if scoring.sinks is None:
        return scores.softmax(-1), tanh
    sinks = scoring.sinks.to(scores.dtype).view(kv_heads, 1, group, 1).expand(-1, queries, -1, -1)
    return torch.cat([by_query, sinks], dim=-1).softmax(-1)[..., :-1].flatten(1, 2).contiguous(), tanh


def _by_kv_head(tensor: Tensor, kv_heads: int) -> Tensor:
    """[rows, heads, dim] seen as [kv_heads, rows, group, dim]: heads that share keys become rows of one product."""
    return torch.unflatten(tensor, 1, (kv_heads, -1)).transpose(0, 1)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _sinks: Tensor | None,
        blocks: list[_Block],
        scoring: Scoring,
        keep: bool,
    ) -> Tensor:
        kv_heads = key.shape[1]
        output = query.new_empty(*query.shape[:2], value.shape[2])
        outputs, grouped = _by_kv_head(output, kv_heads), _by_kv_head(query, kv_heads)
        query = torch.mul(grouped, scoring.scale, out=query.new_empty(grouped.shape))
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        kept: list[Tensor | None] = []
        future = _future(blocks, query)
        for block in blocks:
            probabilities, _ = _probabilities(query[:, block.queries], key[:, block.keys], scoring, future)
            attended = torch.bmm(probabilities, value[:, block.keys])
            outputs[:, block.queries] = attended.unflatten(1, (-1, query.shape[2]))
            kept.append(probabilities if keep and block.short else None)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.blocks, ctx.scoring = blocks, scoring
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        kv_heads, rows, group, dim = query.shape
        grad = _by_kv_head(grads[0], kv_heads).contiguous()
        grad_query = query.new_empty(rows, kv_heads * group, dim)
        grad_queries = _by_kv_head(grad_query, kv_heads)
        grad_key, grad_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        grad_sinks = grad_key.new_zeros(kv_heads, group) if ctx.needs_input_grad[3] else None
        future = _future(ctx.blocks, query)
        for block, probabilities in zip(ctx.blocks, kept, strict=True):
            queries, keys, tanh = query[:, block.queries], key[:, block.keys], None
            if probabilities is None:
                probabilities, tanh = _probabilities(queries, keys, ctx.scoring, future)
            grad_block = grad[:, block.queries].flatten(1, 2)
            grad_value[:, block.keys].add_(torch.bmm(probabilities.mT, grad_block))
            grad_probabilities = torch.bmm(grad_block, value[:, block.keys].mT)
            grad_scores = torch._softmax_backward_data(grad_probabilities, probabilities, -1, probabilities.dtype)
            if grad_sinks is not None:  # The gradients of one softmax's scores add up to zero.
                grad_sinks -= grad_scores.unflatten(1, (-1, group)).sum((1, 3), dtype=torch.float32)
            if tanh is not None:
                grad_scores = torch.ops.aten.tanh_backward(grad_scores, tanh)
            grad_key[:, block.keys].add_(torch.bmm(grad_scores.mT, queries.flatten(1, 2)))
            unscaled = torch.bmm(grad_scores, keys).unflatten(1, (-1, group))
            torch.mul(unscaled, ctx.scoring.scale, out=grad_queries[:, block.queries])
        grad_sinks = None if grad_sinks is None else grad_sinks.flatten()
        return grad_query, grad_key.transpose(0, 1), grad_value.transpose(0, 1), grad_sinks, None, None, None
