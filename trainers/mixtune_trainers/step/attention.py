"""Attention within each example of a pack, as a transformers attention implementation. It picks the kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from mixtune_trainers.step.batched_attention import batched_attention, suits_batching
from mixtune_trainers.step.blocked_attention import KEEP_UP_TO, Scoring, blocked_attention
from mixtune_trainers.step.kernels import EAGER, Kernels
from mixtune_trainers.step.packing import Segments
from mixtune_trainers.step.precision import compute_dtype, without_autocast

# The signature of transformers' attention functions: query, key and value are [1, heads, rows, dim], and the
# output is [1, rows, heads, dim].
Attend = Callable[..., tuple[Tensor, None]]

IMPLEMENTATION = "mixtune_packed"

_NOT_IMPLEMENTED = ("position_bias", "head_mask", "indices")
_FLASH_MAX_HEAD_DIM = 256


def avoid_cudnn_attention() -> None:
    """For the process. On an H100 or B200 torch prefers cuDNN's kernel, which builds a plan for each new shape.

    That takes longer than a generated token should, and every token brings a new number of keys.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def our_attention(config: Any) -> Iterator[None]:
    """Inside, the decoder with this config builds no masks, and its forward pass needs `attend=`."""
    AttentionInterface.register(IMPLEMENTATION, _delegate)
    own, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = own


def _delegate(*args: Any, attend: Attend | None = None, **kwargs: Any) -> tuple[Tensor, None]:
    # The pack travels as an argument, so that a layer recomputed in the backward pass still sees its own.
    if attend is None:
        raise NotImplementedError("the model's layers do not hand their keyword arguments on to the attention function")
    return attend(*args, **kwargs)


@dataclass(frozen=True)
class PackedAttention:
    segments: Segments
    flash: bool
    kernels: Kernels = EAGER

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        _refuse_unknown({name: kwargs.get(name) for name in _NOT_IMPLEMENTED} | {"attention_mask": attention_mask})
        if s_aux is not None and getattr(module, "attention_dropout", False):
            raise NotImplementedError("the model's attention has both sinks and dropout")
        scoring = Scoring(scaling or query.shape[-1] ** -0.5, self.window(sliding_window), softcap, s_aux)
        dtype = compute_dtype(query)
        with without_autocast(query):
            query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
            return self._attend(query, key, value, scoring, dropout)[None], None

    def window(self, sliding_window: int | None) -> int | None:
        """None if it hides no key of this pack."""
        return sliding_window if sliding_window and sliding_window < max(self.segments.keys) else None

    def _by_run(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """With a shared key once for each run that sees it. In fp32, because its gradient is a sum over those."""
        if (rows := self.segments.key_rows) is not None:
            key, value = (one.float().index_select(0, rows).to(one.dtype) for one in (key, value))
        return key, value

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, dropout: float) -> Tensor:
        if dropout:
            return sdpa_by_example(query, *self._by_run(key, value), self.segments, scoring, dropout)
        if self.flash and not scoring.softcap and value.shape[-1] <= query.shape[-1] <= _FLASH_MAX_HEAD_DIM:
            return flash_attention(query, *self._by_run(key, value), self.segments, scoring)
        is_plain, own = query.is_cpu and scoring == Scoring(scoring.scale), self.kernels.attend
        if is_plain and own and (output := own(query, key, value, self.segments, scoring.scale)) is not None:
            return output
        if is_plain and suits_batching(self.segments):
            return batched_attention(query, *self._by_run(key, value), self.segments, scoring.scale)
        # torch's CPU kernel works in tiles of 512 keys: wasteful on short examples, good for the cache on long ones.
        long = query.is_cpu and max(self.segments.keys) > KEEP_UP_TO and scoring.sinks is None
        long = long and sum(self.segments.keys) < 1.5 * len(query)  # It would compute a shared beginning each time.
        if long and not scoring.softcap and not scoring.window and value.shape[-1] == query.shape[-1]:
            return sdpa_by_example(query, *self._by_run(key, value), self.segments, scoring)
        return blocked_attention(query, key, value, self.segments, scoring)


def _refuse_unknown(arguments: dict[str, object]) -> None:
    for name, argument in arguments.items():
        if argument is not None:
            raise NotImplementedError(f"the model's attention takes `{name}`")


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """One kernel for the whole pack. It aligns the last query of a segment with the last key, as `Segments` does."""
    width = value.shape[-1]
    value = F.pad(value, (0, query.shape[-1] - width)) if width < query.shape[-1] else value
    inputs = query.contiguous(), key.contiguous(), value.contiguous()
    if scoring.sinks is not None:
        output = _FlashWithSinks.apply(*inputs, scoring.sinks, segments, scoring)  # type: ignore[no-untyped-call]
    else:
        output = _varlen(*inputs, segments, scoring)
    assert isinstance(output, Tensor)
    return output[..., :width]


def _window(scoring: Scoring) -> tuple[int, int]:
    return scoring.window - 1 if scoring.window else -1, 0


def _varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring, lse: bool = False) -> Any:
    from torch.nn.attention import varlen  # Importing it registers operators, which takes a while.

    return varlen.varlen_attn(
        query,
        key,
        value,
        segments.query_offsets,
        segments.key_offsets,
        max(segments.queries),
        max(segments.keys),
        return_aux=varlen.AuxRequest(lse=lse),
        scale=scoring.scale,
        window_size=_window(scoring),
        enable_gqa=query.shape[1] != key.shape[1],
    )


class _FlashWithSinks(torch.autograd.Function):
    """A sink only adds to each softmax's denominator.

    The backward kernel makes the probabilities again as exp(score - lse). Given the lse and the output with the sink
    in them, it computes the gradients with the sink.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, segments: Segments, scoring: Scoring
    ) -> Tensor:
        made: tuple[Tensor, Tensor] = _varlen(query, key, value, segments, scoring, lse=True)
        output, without = made  # The lse is [heads, queries].
        lse = torch.logaddexp(without, sinks.float()[:, None])
        output.mul_((without - lse).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        ctx.segments, ctx.scoring = segments, scoring
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        grad, segments, scoring = grads[0].contiguous(), ctx.segments, ctx.scoring
        bounds = (segments.query_offsets, segments.key_offsets, max(segments.queries), max(segments.keys))
        no_dropout = query.new_zeros(2, dtype=torch.uint64)
        of_inputs = torch.ops.torch_attn._varlen_attn_backward(
            grad,
            query,
            key,
            value,
            output,
            lse,
            *bounds,
            not scoring.window,
            no_dropout,
            scoring.scale,
            _window(scoring),
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((sinks.float()[:, None] - lse).exp() * (grad.float() * output).sum(-1).T).sum(1)
        return *of_inputs, grad_sinks, None, None


def sdpa_by_example(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring, dropout: float = 0.0
) -> Tensor:
    if scoring.softcap:
        raise NotImplementedError("Attention with both dropout and capped scores is not implemented.")
    outputs = []
    runs = zip(query.split(segments.queries), key.split(segments.keys), value.split(segments.keys), strict=True)
    for queries, keys, values in runs:
        length, shared = len(keys), len(keys) - len(queries)
        # sdpa aligns the first query with the first key, so a shared beginning gets stand-in queries.
        padded = F.pad(queries, (0, 0, 0, 0, shared, 0)) if shared else queries
        visible = None
        if scoring.window:
            visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - scoring.window)
        attended = F.scaled_dot_product_attention(
            padded.transpose(0, 1)[None],
            keys.transpose(0, 1)[None],
            values.transpose(0, 1)[None],
            attn_mask=visible,
            dropout_p=dropout,
            is_causal=visible is None,
            scale=scoring.scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        outputs.append(attended.squeeze(0).transpose(0, 1)[shared:])
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
