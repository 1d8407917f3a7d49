"""A plain decoder layer through `layer.cpp`: one call forward and one backward, where its blocks would take 26.

Between calls one thread runs Python with cold caches and the others wait, which in a small model is much of a step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mixtune_trainers.step import linear
from mixtune_trainers.step.attention import PackedAttention
from mixtune_trainers.step.layer import PlainLayer, plain_layer
from mixtune_trainers.step.mlp import CPU_ROWS
from mixtune_trainers.step.native.attention import layout_of
from mixtune_trainers.step.native.elementwise import ROWS_A_SUM, sums_for_gain
from mixtune_trainers.step.native.library import Library
from mixtune_trainers.step.native.products import cast, gradients_like, is_plain, packed
from mixtune_trainers.step.packing import Segments
from mixtune_trainers.step.precision import compute_dtype
from mixtune_trainers.step.products import Weights, ranks_of
from mixtune_trainers.step.self_attention import options_of

_GROUPS = slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 7)  # The projections that read one input.


def whole_layer(library: Library, module: nn.Module) -> Callable[..., Any] | None:
    """A forward pass for `module`, if it is a plain layer. What that cannot take goes to the one it has now.

    Only for one worker: ZeRO needs all workers' gradients in one order, and the two ways make them in different ones.
    """
    if (dist.is_initialized() and dist.get_world_size() > 1) or not (layer := plain_layer(module)):
        return None
    return partial(_forward, library, layer, module.forward)


class _Call(NamedTuple):
    library: Library
    layer: PlainLayer
    scales: list[float]
    segments: Segments
    attention_scale: float


def _forward(library: Library, layer: PlainLayer, by_blocks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    attend = kwargs.get("attend")
    if len(args) != 1 or type(attend) is not PackedAttention or linear.watcher.get():
        return by_blocks(*args, **kwargs)
    x, options = args[0], options_of(layer.attention)
    if attend.window(options["sliding_window"]) or options["dropout"] or options["softcap"]:
        return by_blocks(*args, **kwargs)
    tensors, constants = linear.weights_of(layer.projections)
    gains = [module.weight for module, _ in layer.norms]
    cos, sin = (angles.to(x.dtype).contiguous() for angles in kwargs["position_embeddings"])
    rows, dim = sum(attend.segments.queries), layer.attention.head_dim
    if not (
        rows <= CPU_ROWS  # A longer pack's MLP goes in parts, to save memory.
        and library.takes(x, cos, sin)
        and x.dtype == compute_dtype(x)
        and x.shape[:-1] == (1, rows)
        and cos.shape == sin.shape == (1, rows, dim)
        and _fit(linear.by_layer(tensors), gains, x.shape[2], dim)
    ):
        return by_blocks(*args, **kwargs)
    call = _Call(library, layer, constants.scales, attend.segments, float(options["scaling"] or dim**-0.5))
    return _Layer.apply(call, x.contiguous(), cos, sin, *gains, *tensors)  # type: ignore[no-untyped-call]


def _fit(projections: Sequence[Weights], gains: Sequence[Tensor], width: int, dim: int) -> bool:
    if not all(map(is_plain, projections)) or any(gain.shape != (width,) for gain in gains):
        return False
    shapes = [one.weight.shape for one in projections]
    queries, keys, wide = shapes[0][0], shapes[1][0], shapes[4][0]
    expected = [(queries, width), *[(keys, width)] * 2, (width, queries), *[(wide, width)] * 2, (width, wide)]
    return shapes == expected and dim % 2 == keys % dim == queries % keys == 0


def _arguments(
    call: _Call, kept: tuple[Tensor, ...], projections: Sequence[Weights], gradients: Sequence[Weights] = ()
) -> tuple[list[Any], int]:
    """Those that both passes begin with, and the number of keys of all attention's shares."""
    rows, dim = kept[1].shape[1:]
    groups = [packed(rows, projections[one], call.scales[one], gradients[one]) for one in _GROUPS]
    heads, kv_heads = (one.weight.shape[0] // dim for one in projections[:2])
    layout, all_keys = layout_of(call.segments, heads, kv_heads, dim, dim)
    return [kept, *groups, *layout, call.attention_scale, call.layer.activation != "silu"], all_keys


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, cos: Tensor, sin: Tensor, *parameters: Any) -> Tensor:
        projections = cast(linear.by_layer(parameters[2:]), x.dtype)
        (_, rows, width), ranks = x.shape, ranks_of(projections)
        queries, keys, _, _, wide, _, _ = (one.weight.shape[0] for one in projections)
        # In the order of `DecoderLayer` in layer.cpp.
        widths = [width, queries, keys, keys, queries, width, width, wide, wide, *(sum(ranks[one]) for one in _GROUPS)]
        made = [x.new_empty(rows, one) for one in widths]
        made += [x.new_empty(rows, one, dtype=torch.float32) for one in (1, 1, queries // cos.shape[2])]
        output, gains = torch.empty_like(x), _gains(call, parameters)
        arguments, _ = _arguments(call, (x, cos, sin, *gains, *made), projections)
        call.library.call("layer_forward", x.dtype, *arguments, *(norm.eps for _, norm in call.layer.norms), output)
        ctx.save_for_backward(x, cos, sin, *made, *parameters)
        ctx.call, ctx.made = call, len(made)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, (x, cos, sin, *saved) = ctx.call, ctx.saved_tensors
        made, parameters = saved[: ctx.made], saved[ctx.made :]
        _, for_x, _, _, for_first, for_second, *needed = ctx.needs_input_grad
        projections, gains = cast(linear.by_layer(parameters[2:]), x.dtype), _gains(call, parameters)
        gradients = gradients_like(projections, linear.by_layer(needed), x.dtype)
        grad_x = torch.empty_like(x) if for_x or for_first else None
        sums = [sums_for_gain(*x.shape[1:]) if one else None for one in (for_first, for_second)]
        arguments, all_keys = _arguments(call, (x, cos, sin, *gains, *made), projections, gradients)
        arguments += [all_keys, grads[0].contiguous(), grad_x, *sums, ROWS_A_SUM]
        call.library.call("layer_backward", x.dtype, *arguments)
        of_gains = (None if one is None else one.sum(0) for one in sums)
        return None, grad_x, None, None, *of_gains, *(one for projection in gradients for one in projection)


def _gains(call: _Call, parameters: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(call.layer.norms, parameters[:2], strict=True)
    return [norm.gain(weight).float().contiguous() for (_, norm), weight in pairs]
