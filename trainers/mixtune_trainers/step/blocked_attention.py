"""Causal attention over packed examples as batched matrix products, one block of queries at a time.

A block meets only the keys that it can see, so little of the masked triangle is computed. Some probabilities
are kept for the backward pass and the rest are made again, so memory stays linear in the length.
It runs on any device, and supports sliding windows, capped scores and sinks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixtune_trainers.step.packing import Segments

# A pack keeps as many probabilities as one of examples this long has: less memory than the layer's other activations.
KEEP_UP_TO = 1024
CPU_BLOCK = 64
CPU_HALF_BLOCK = 128  # A product in bf16 is quicker, and its call slower.
GPU_BLOCK = 512
_SHARED_BY_THREADS = 2**22  # The multiplications of a product that is worth dividing.


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None  # how many keys a query sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value


def blocked_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """query: [rows, heads, dim]; key, value: [rows, kv_heads, dim]. Returns [rows, heads, value's dim]."""
    size = (CPU_BLOCK if query.dtype == torch.float32 else CPU_HALF_BLOCK) if query.is_cpu else GPU_BLOCK
    room = 0
    if torch.is_grad_enabled() and query.is_cpu and scoring.softcap is None:
        room = sum(block.pairs for block in _blocks(0, KEEP_UP_TO, 0, size, scoring.window)) * len(query) // KEEP_UP_TO
    runs = list(_runs(segments, size, scoring.window))
    output: Tensor = _BlockedAttention.apply(query, key, value, scoring.sinks, runs, scoring, room)  # type: ignore[no-untyped-call]
    return output


class _Block(NamedTuple):
    queries: slice
    """Of the pack's rows."""
    keys: slice
    """Of its run's keys."""

    @property
    def pairs(self) -> int:
        return int((self.queries.stop - self.queries.start) * (self.keys.stop - self.keys.start))


class _Run(NamedTuple):
    spans: list[tuple[int, int]]
    """The first row and the length of each stretch of its keys."""
    blocks: list[_Block]

    def gather(self, rows: Tensor) -> Tensor:
        """From the pack's [rows, kv_heads, dim] to its own [kv_heads, keys, dim]."""
        return torch.cat([rows.narrow(0, *span).transpose(0, 1) for span in self.spans], dim=1)

    def add_to(self, rows: Tensor, own: Tensor) -> None:
        parts = own.transpose(0, 1).split([length for _, length in self.spans])
        for span, part in zip(self.spans, parts, strict=True):
            rows.narrow(0, *span).add_(part)


def _runs(segments: Segments, size: int, window: int | None) -> Iterator[_Run]:
    start = 0
    spans: list[tuple[int, int]] = []
    for queries, keys in zip(segments.queries, segments.keys, strict=True):
        shared = keys - queries
        places = zip(spans, accumulate((length for _, length in spans), initial=0), strict=False)
        spans = [*((row, min(length, shared - at)) for (row, length), at in places if at < shared), (start, queries)]
        yield _Run(spans, list(_blocks(start, queries, shared, size, window)))
        start += queries


def _blocks(start: int, queries: int, shared: int, size: int, window: int | None) -> Iterator[_Block]:
    for first in range(0, queries, size):
        end = min(first + size, queries)
        oldest = max(0, shared + first + 1 - window) if window else 0
        yield _Block(slice(start + first, start + end), slice(oldest, shared + end))


def _future(runs: list[_Run], like: Tensor) -> Tensor:
    """[query, 1, key]: minus infinity where the key comes after the query."""
    size = max(block.queries.stop - block.queries.start for run in runs for block in run.blocks[:1])
    return like.new_full((size, size), -torch.inf).triu_(1)[:, None]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`bmm`. BLAS gives each thread whole heads, so with three heads one of two threads idles half of the time."""
    (heads, rows, inner), columns = left.shape, right.shape[2]
    uneven = left.is_cpu and left.dtype == torch.float32 and heads % torch.get_num_threads()
    if not uneven or rows * inner * columns < _SHARED_BY_THREADS:
        return torch.bmm(left, right)
    output = left.new_empty(heads, rows, columns)
    for own_left, own_right, own in zip(left, right, output, strict=True):
        torch.mm(own_left, own_right, out=own)
    return output


def _probabilities(query: Tensor, key: Tensor, scoring: Scoring, future: Tensor) -> tuple[Tensor, Tensor | None]:
    """query: [kv_heads, queries, group, dim], scaled. Also returns the tanh of capped scores, for their gradient."""
    kv_heads, queries, group, _ = query.shape
    keys = key.shape[1]
    scores = _product(query.flatten(1, 2), key.mT)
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


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is in fp32."""
    if left.dtype == total.dtype:
        total.baddbmm_(left, right)
    else:
        total.add_(torch.bmm(left, right))


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _sinks: Tensor | None,
        runs: list[_Run],
        scoring: Scoring,
        room: int,
    ) -> Tensor:
        """The probabilities of up to `room` pairs of a query and a key are kept."""
        kv_heads = key.shape[1]
        output = query.new_empty(*query.shape[:2], value.shape[2])
        outputs, grouped = _by_kv_head(output, kv_heads), _by_kv_head(query, kv_heads)
        query = torch.mul(grouped, scoring.scale, out=query.new_empty(grouped.shape))
        kept: list[Tensor | None] = []
        future = _future(runs, query)
        for run in runs:
            keys, values = run.gather(key), run.gather(value)
            for block in run.blocks:
                probabilities, _ = _probabilities(query[:, block.queries], keys[:, block.keys], scoring, future)
                attended = _product(probabilities, values[:, block.keys])
                outputs[:, block.queries] = attended.unflatten(1, (-1, query.shape[2]))
                room -= block.pairs
                kept.append(probabilities if room >= 0 else None)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.runs, ctx.scoring = runs, scoring
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *saved = ctx.saved_tensors
        kv_heads, rows, group, dim = query.shape
        grad = _by_kv_head(grads[0], kv_heads).contiguous()
        grad_query = query.new_empty(rows, kv_heads * group, dim)
        grad_queries = _by_kv_head(grad_query, kv_heads)
        grad_key, grad_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        grad_sinks = grad_key.new_zeros(kv_heads, group) if ctx.needs_input_grad[3] else None
        future, kept = _future(ctx.runs, query), iter(saved)
        for run in ctx.runs:
            keys, values = run.gather(key), run.gather(value)
            grad_keys, grad_values = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (keys, values))
            for block in run.blocks:
                queries, seen, tanh = query[:, block.queries], keys[:, block.keys], None
                if (probabilities := next(kept)) is None:
                    probabilities, tanh = _probabilities(queries, seen, ctx.scoring, future)
                grad_block = grad[:, block.queries].flatten(1, 2)
                _add_product(grad_values[:, block.keys], probabilities.mT, grad_block)
                grad_probabilities = _product(grad_block, values[:, block.keys].mT)
                grad_scores = torch._softmax_backward_data(grad_probabilities, probabilities, -1, probabilities.dtype)
                if grad_sinks is not None:  # The gradients of one softmax's scores add up to zero.
                    grad_sinks -= grad_scores.unflatten(1, (-1, group)).sum((1, 3), dtype=torch.float32)
                if tanh is not None:
                    grad_scores = torch.ops.aten.tanh_backward(grad_scores, tanh)
                _add_product(grad_keys[:, block.keys], grad_scores.mT, queries.flatten(1, 2))
                unscaled = _product(grad_scores, seen).unflatten(1, (-1, group))
                torch.mul(unscaled, ctx.scoring.scale, out=grad_queries[:, block.queries])
            run.add_to(grad_key, grad_keys)
            run.add_to(grad_value, grad_values)
        grad_sinks = None if grad_sinks is None else grad_sinks.flatten()
        return grad_query, grad_key, grad_value, grad_sinks, None, None, None
