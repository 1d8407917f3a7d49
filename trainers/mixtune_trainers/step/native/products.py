"""Matrix products through `product.cpp` and `linear.cpp`. What they cannot take goes to torch."""

import struct
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mixtune_trainers.step.native.library import Library
from mixtune_trainers.step.products import Products, Term, Weights, ranks_of

# `Layers` and `Layer` of linear.cpp.
_LAYERS, _LAYER = struct.Struct("4l"), struct.Struct("3ld6P")
_NO_GRADIENTS = Weights(None, None, None, None)


class NativeProducts(Products):
    def __init__(self, library: Library) -> None:
        self._library = library

    def sum(self, terms: Iterable[Term], bias: Tensor | None = None) -> Tensor:
        terms = list(terms)
        if not (described := self._described(terms)):
            return super().sum(terms, bias)
        left, right = terms[0]
        output = left.new_empty(left.shape[0], right.shape[1])
        self._library.call("product", left.dtype, described, len(terms), *output.shape, output)
        return output if bias is None else output.add_(bias)

    def add(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        fits = total.is_contiguous() and total.shape == (left.shape[0], right.shape[1])
        if not (fits and (described := self._described([(left, right)]))):
            return super().add(total, left, right)
        return self._library.call("add_product", left.dtype, described, 1, *total.shape, total)

    def logits(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self.sum([(rows, weight.T)])

    def outputs(self, x: Tensor, layers: Sequence[Weights], scales: Sequence[float]) -> tuple[list[Tensor], Tensor]:
        if not self._takes(layers, x=x):
            return super().outputs(x, layers, scales)
        rows, layers = x.shape[0], cast(layers, x.dtype)
        outputs = [x.new_empty(rows, layer.weight.shape[0]) for layer in layers]
        low = x.new_empty(rows, sum(ranks_of(layers)))
        self._library.call("linear_outputs", x.dtype, packed(rows, layers, scales), x.contiguous(), low, (*outputs,))
        for output, layer in zip(outputs, layers, strict=True):
            if layer.bias is not None:
                output.add_(layer.bias.to(x.dtype))
        return outputs, low

    def input_gradient(
        self, grads: Sequence[Tensor], layers: Sequence[Weights], scales: Sequence[float], needed: bool = True
    ) -> tuple[Tensor | None, Tensor]:
        if not self._takes(layers, grads):
            return super().input_gradient(grads, layers, scales, needed)
        grads = tuple(grad.contiguous() for grad in grads)
        first, layers = grads[0], cast(layers, grads[0].dtype) if needed else layers
        grad_x = first.new_empty(first.shape[0], layers[0].weight.shape[1]) if needed else None
        grad_low = first.new_empty(first.shape[0], sum(ranks_of(layers)))
        described = packed(len(first), layers, scales)
        self._library.call("linear_input_gradient", first.dtype, described, grads, grad_x, grad_low)
        return grad_x, grad_low

    def weight_gradients(
        self,
        grads: Sequence[Tensor],
        layers: Sequence[Weights],
        scales: Sequence[float],
        needed: Sequence[Weights],
        *saved: Tensor,
    ) -> list[Tensor | None]:
        if not self._takes(layers, grads, saved[0]):
            return super().weight_gradients(grads, layers, scales, needed, *saved)
        grads, inputs = (tuple(one.contiguous() for one in tensors) for tensors in (grads, saved))
        dtype = grads[0].dtype
        made = gradients_like(layers, needed, dtype)
        self._library.call(
            "linear_weight_gradients", dtype, packed(len(grads[0]), layers, scales, made), grads, *inputs
        )
        parts = zip(made, grads, needed, strict=True)
        return [one for own, grad, need in parts for one in own._replace(bias=grad.sum(0) if need.bias else None)]

    def _generated(self, rows: Tensor, weight: Tensor, bias: Tensor | None, adapter: list[Term]) -> Tensor:
        return self.sum([(rows, weight.T), *adapter], bias)

    def _takes(self, layers: Sequence[Weights], grads: Sequence[Tensor] = (), x: Tensor | None = None) -> bool:
        """`x` is the layers' input, and `grads` are their outputs' gradients."""
        states = grads if x is None else (x, *grads)
        if not self._library.takes(*states) or not all(map(is_plain, layers)):
            return False
        rows, inputs = states[0].shape[0], layers[0].weight.shape[1]
        return (
            (x is None or x.shape == (rows, inputs))
            and all(layer.weight.shape[1] == inputs for layer in layers)
            and all(grad.shape == (rows, layer.weight.shape[0]) for grad, layer in zip(grads, layers, strict=False))
        )

    def _described(self, terms: Sequence[Term]) -> list[int]:
        """As `Term`s of product.h, or empty. A term of the wrong shape is left for torch to refuse."""
        if not self._library.takes(*(factor for term in terms for factor in term)):
            return []
        rows, columns = terms[0][0].shape[0], terms[0][1].shape[1]
        described = []
        for left, right in terms:
            depth, left_strides, right_strides = right.shape[0], left.stride(), right.stride()
            ends_mid_step = left_strides[1] == 1 and depth * left.itemsize % 4
            fits = left.shape == (rows, depth) and right.shape == (depth, columns)
            if not fits or ends_mid_step or 1 not in left_strides or 1 not in right_strides:
                return []
            described += [left.data_ptr(), *left_strides, right.data_ptr(), *right_strides, depth]
        return described


def is_plain(layer: Weights) -> bool:
    """Each of its sizes is the depth of some product, which in bf16 goes two at a time."""
    weight, _, a, b = layer
    if not (isinstance(weight, Tensor) and weight.is_cpu and weight.ndim == 2 and weight.is_contiguous()):
        return False
    outputs, inputs = weight.shape
    if outputs % 2 or inputs % 2 or not weight.numel():
        return False
    if a is None:
        return True
    rank = a.shape[0]
    fits = (a.shape, b.shape) == ((rank, inputs), (outputs, rank)) and rank % 2 == 0
    return fits and all(one.dtype == torch.float32 and one.is_cpu and one.is_contiguous() for one in (a, b))


def cast(layers: Sequence[Weights], dtype: torch.dtype) -> list[Weights]:
    return [one if one.weight.dtype == dtype else one._replace(weight=one.weight.to(dtype)) for one in layers]


def gradients_like(layers: Sequence[Weights], needed: Sequence[Weights], dtype: torch.dtype) -> list[Weights]:
    """Room for those that linear.cpp makes."""
    return [
        Weights(
            weight=layer.weight.new_empty(layer.weight.shape, dtype=dtype) if need.weight else None,
            bias=None,
            a=torch.empty_like(layer.a) if need.a else None,
            b=torch.empty_like(layer.b) if need.b else None,
        )
        for layer, need in zip(layers, needed, strict=True)
    ]


def packed(rows: int, layers: Sequence[Weights], scales: Sequence[float], gradients: Sequence[Weights] = ()) -> bytes:
    """It holds the tensors' addresses, so the caller keeps them."""
    ranks, gradients = ranks_of(layers), gradients or [_NO_GRADIENTS] * len(layers)
    described = _LAYERS.pack(rows, layers[0].weight.shape[1], sum(ranks), len(layers))
    for at, (layer, scale, of) in enumerate(zip(layers, scales, gradients, strict=True)):
        tensors = layer.weight, layer.a, layer.b, of.weight, of.a, of.b
        addresses = [0 if one is None else one.data_ptr() for one in tensors]
        described += _LAYER.pack(layer.weight.shape[0], ranks[at], sum(ranks[:at]), scale, *addresses)
    return described
