"""DeepSeek-V4's attention for packed examples, in memory that grows linearly with their length.

The stock attention builds every score at once (690 GB for one layer at 65,536 tokens), and its compressors pool
tokens across the borders of packed examples. Here each worker keeps its own queries. Keys have one head, so it
gathers those and the compressors' projections for the whole pack, and compresses each example by itself. Queries
then attend a block at a time, and a block's scores are computed again in the backward pass instead of being kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

BLOCK_TOKENS = 256

Group = dist.ProcessGroup | None


def has_compressed_attention(model: nn.Module) -> bool:
    return bool(_stock_modules(model, "DeepseekV4Attention"))


def use_blockwise_attention(model: nn.Module, group: Group = None) -> bool:
    """Replace the attention of a DeepSeek-V4 model for training, and say whether it is one.

    Afterwards the model takes one row of examples, each starting where `position_ids` is 0. With a `group`, its
    workers pass consecutive parts of that row, of equal length. A call with `use_cache=True` takes the stock way.
    """
    for attention in _stock_modules(model, "DeepseekV4Attention"):
        attention.forward = partial(_unless_cached, partial(_attention, attention, group), attention.forward)
    for decoder in _stock_modules(model, "DeepseekV4Model"):
        decoder.register_forward_pre_hook(_without_masks, with_kwargs=True)
    return has_compressed_attention(model)


def _stock_modules(model: nn.Module, name: str) -> list[nn.Module]:
    """By exact class: a model's own code may use the same names for other mathematics."""
    stock = ("transformers.models.deepseek_v4.modeling_deepseek_v4", name)
    return [module for module in model.modules() if (type(module).__module__, type(module).__name__) == stock]


def _without_masks(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model takes a dictionary for masks that are ready, and builds no square one."""
    return args, kwargs if kwargs.get("use_cache") else kwargs | {"attention_mask": {}, "use_cache": False}


def _unless_cached(blockwise: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (blockwise if kwargs.get("cache") is None else stock)(*args, **kwargs)


@dataclass(frozen=True)
class _Block:
    """Consecutive queries of one example. All numbers count tokens of the whole pack."""

    tokens: range
    example: range


def _blocks(positions: Tensor, own: range) -> list[_Block]:
    borders = [*(positions == 0).nonzero().flatten().tolist(), len(positions)]
    blocks = []
    for start, stop in pairwise(borders):
        mine = range(max(start, own.start), min(stop, own.stop))
        blocks += [_Block(mine[i : i + BLOCK_TOKENS], range(start, stop)) for i in range(0, len(mine), BLOCK_TOKENS)]
    return blocks


def _attention(
    layer: Any,
    group: Group,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    (hidden,) = hidden_states  # [tokens, hidden]
    tokens = len(hidden)
    cos, sin = (part[0] for part in position_embeddings[layer.rope_layer_type])
    positions = _gather(position_ids[0], group)
    first = tokens * dist.get_rank(group) if group else 0
    blocks = _blocks(positions, range(first, first + tokens))
    sizes = [len(block.tokens) for block in blocks]

    latent = layer.q_a_norm(layer.q_a_proj(hidden))
    queries = _rotate(layer.q_b_norm(layer.q_b_proj(latent).view(tokens, -1, layer.head_dim)), cos, sin)
    keys = _gather(_rotate(layer.kv_norm(layer.kv_proj(hidden))[:, None], cos, sin)[:, 0], group)  # Also the values.
    compressed = _Compressed(layer.compressor, hidden, positions, group) if layer.compressor else None
    choices = _choose(layer, hidden, latent, positions, blocks, group)
    sinks = layer.sinks.clone()  # ZeRO-3 may have released the parameter by the time a block is computed again.

    outputs = []
    for block, block_queries, chosen in zip(blocks, queries.split(sizes), choices, strict=True):
        window_start = max(block.example.start, block.tokens.start - layer.sliding_window + 1)
        window = keys[window_start : block.tokens.stop]
        entries = compressed.seen_by(block) if compressed else keys[:0]
        attend = partial(_attend, layer, block, chosen)
        outputs.append(checkpoint(attend, block_queries, window, entries, sinks, use_reentrant=False))
    output = _rotate(torch.cat(outputs), cos, -sin)
    return layer.o_b_proj(layer.o_a_proj(output.view(1, tokens, layer.config.o_groups, -1)).flatten(2)), None


class _Compressed:
    """One entry for each complete run of `rate` tokens of each example of the whole pack."""

    def __init__(self, compressor: Any, hidden: Tensor, positions: Tensor, group: Group) -> None:
        self._rate = rate = compressor.compress_rate
        closes_run = (positions + 1) % rate == 0
        self._entries_before = [0, *closes_run.cumsum(0).tolist()]
        runs = closes_run.nonzero() + torch.arange(1 - rate, 1, device=hidden.device)  # [entries, rate]
        run_positions = positions[runs[:, 0]]

        projected = _gather(torch.cat([compressor.kv_proj(hidden), compressor.gate_proj(hidden)], dim=-1), group)
        values, gates = _rows(projected, runs).chunk(2, dim=-1)
        gates = gates + compressor.position_bias
        if values.shape[-1] == 2 * compressor.head_dim:
            # Overlapping runs: a token's first half goes to the next entry, its second half to its own.
            outside = (run_positions == 0)[:, None, None]
            values, gates = _with_previous_run(values, outside, 0.0), _with_previous_run(gates, outside, -torch.inf)
        pooled = compressor.kv_norm((values * gates.softmax(dim=1, dtype=torch.float32).to(values.dtype)).sum(dim=1))
        # The rotary module looks at the largest position, so give it the pack's, which is never empty.
        cos, sin = compressor.rotary_emb(pooled, position_ids=positions[None], layer_type="compress")
        self._entries = _rotate(pooled[:, None], cos[0, runs[:, 0]], sin[0, runs[:, 0]])[:, 0]

    def seen_by(self, block: _Block) -> Tensor:
        """The entries of the block's example that are complete at its last token."""
        return self._entries[self._entries_before[block.example.start] : self._entries_before[block.tokens.stop]]


def _with_previous_run(halves: Tensor, outside: Tensor, nothing: float) -> Tensor:
    for_next, own = halves.chunk(2, dim=-1)
    return torch.cat([for_next.roll(1, dims=0).masked_fill(outside, nothing), own], dim=1)


@torch.no_grad()
def _choose(
    layer: Any, hidden: Tensor, latent: Tensor, positions: Tensor, blocks: list[_Block], group: Group
) -> list[Tensor | None]:
    """For each block, the entries that the indexer picks for each query, or None where it sees all earlier ones."""
    indexer = layer.compressor.indexer if layer.compressor else None
    if indexer is None:
        return [None] * len(blocks)
    compressed = _Compressed(indexer, hidden, positions, group)
    sizes = [len(block.tokens) for block in blocks]
    choices: list[Tensor | None] = []
    for block, block_hidden, block_latent in zip(blocks, hidden.split(sizes), latent.split(sizes), strict=True):
        entries = compressed.seen_by(block)
        if len(entries) <= indexer.index_topk:
            choices.append(None)
            continue
        own_positions = positions[block.tokens.start : block.tokens.stop]
        cos, sin = indexer.rotary_emb(hidden, position_ids=own_positions[None], layer_type="compress")
        queries = _rotate(indexer.q_b_proj(block_latent).view(len(block.tokens), -1, indexer.head_dim), cos[0], sin[0])
        scores = indexer.scorer(queries[None], entries[None], block_hidden[None])[0]
        # As wide as the stock model's row for this example, so that ties fall the same way in any pack or block.
        scores = functional.pad(scores, (0, -(-len(block.example) // indexer.compress_rate) - len(entries)))
        future = torch.arange(scores.shape[1], device=scores.device) >= _complete(block, indexer, scores)
        choices.append(scores.masked_fill(future, -torch.inf).topk(indexer.index_topk).indices.int())
    return choices


def _complete(block: _Block, compressor: Any, like: Tensor) -> Tensor:
    """How many entries of its example are complete at each query: [queries, 1]."""
    seen = torch.arange(1, len(block.tokens) + 1, device=like.device) + (block.tokens.start - block.example.start)
    complete: Tensor = seen[:, None] // compressor.compress_rate
    return complete


def _attend(
    layer: Any, block: _Block, chosen: Tensor | None, queries: Tensor, window: Tensor, entries: Tensor, sinks: Tensor
) -> Tensor:
    """One softmax over the sliding window, the compressed entries and the head's sink. Queries: [n, heads, size]."""
    places = torch.arange(len(window), device=window.device)
    distance = places[-len(queries) :, None] - places
    hidden = [(distance < 0) | (distance >= layer.sliding_window)]
    keys = [window]
    if layer.compressor:
        numbers = torch.arange(len(entries), device=window.device) if chosen is None else chosen
        hidden.append(numbers >= _complete(block, layer.compressor, window))
        keys.append(entries if chosen is None else _rows(entries, chosen.clamp(max=len(entries) - 1)))

    scores = torch.cat([queries @ part.mT for part in keys], dim=-1).float() * layer.scaling
    scores = scores.masked_fill(torch.cat(hidden, dim=-1)[:, None], -torch.inf)
    weights = torch.cat([scores, sinks.float()[:, None].expand(len(queries), -1, 1)], dim=-1).softmax(dim=-1)[..., :-1]
    weights = functional.dropout(weights, layer.attention_dropout, layer.training).to(queries.dtype)
    parts = weights.split([part.shape[-2] for part in keys], dim=-1)
    return torch.stack([part @ values for part, values in zip(parts, keys, strict=True)]).sum(dim=0)


def _rows(table: Tensor, numbers: Tensor) -> Tensor:
    """`table[numbers]`, with a backward pass that adds in a fixed order on CPU."""
    return table.index_select(0, numbers.flatten()).view(*numbers.shape, table.shape[-1])


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

    rotated: Tensor = apply_rotary_pos_emb(heads, cos, sin)  # [tokens, heads, size] and [tokens, rotated size]
    return rotated


def _gather(local: Tensor, group: Group) -> Tensor:
    """Every worker's tokens, in order."""
    whole: Tensor = local if group is None else _Gather.apply(local, group)  # type: ignore[no-untyped-call]
    return whole


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        whole = local.new_empty(group.size(), *local.shape)
        dist.all_gather(list(whole), local.contiguous(), group)
        return whole.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Each worker's loss depends on all tokens, so a token's gradient is the sum over the workers."""
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total.chunk(ctx.group.size())[ctx.group.rank()], None
