"""The step's matrix products, through torch. Autograd sees none of them."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import mkldnn

from mixtune_trainers.step.four_bit import FourBit

Term = tuple[Tensor, Tensor]

CPU_CACHED_VALUES = 2**20
_FEW_ROWS, _LARGE_WEIGHT = 128, 2**18


class Weights(NamedTuple):
    """The tensors of one layer, or their gradients."""

    weight: Any
    bias: Any
    a: Any
    b: Any


def ranks_of(layers: Sequence[Weights]) -> list[int]:
    return [0 if layer.a is None else len(layer.a) for layer in layers]


def stacked_a(layers: Sequence[Weights], scales: Sequence[float], dtype: torch.dtype) -> Tensor | None:
    """[sum of ranks, in]. The scale goes in here, where it is cheapest."""
    scaled = [layer.a * scale for layer, scale in zip(layers, scales, strict=True) if layer.a is not None]
    return torch.cat(scaled).to(dtype) if scaled else None


class Products:
    def sum(self, terms: Iterable[Term], bias: Tensor | None = None) -> Tensor:
        """Of left @ right. The terms are taken one at a time, since a weight may be made as it is asked for."""
        total: Tensor | None = None
        for left, right in terms:
            if total is None:
                total = left @ right if bias is None else torch.addmm(bias, left, right)
            else:
                total.addmm_(left, right)
            del right
        assert total is not None
        return total

    def add(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total` is in fp32."""
        if left.dtype == total.dtype:
            total.addmm_(left, right)
            return
        # A CPU adds half precision by way of an fp32 copy, which should stay in the cache.
        rows = max(1, CPU_CACHED_VALUES // total.shape[1]) if total.is_cpu else len(total)
        for own_total, part in zip(total.split(rows), (left @ right).split(rows), strict=True):
            own_total.add_(part)

    def logits(self, rows: Tensor, weight: Tensor) -> Tensor:
        """For few rows and a large vocabulary oneDNN, with the weight as its left factor, is twice as fast as BLAS."""
        return _by_onednn(weight, rows, None).T if _suits_onednn(rows) else rows @ weight.T

    def output(self, x: Tensor, layer: Weights, adapter: list[Term], *, generating: bool = False) -> Tensor:
        bias = None if layer.bias is None else layer.bias.to(x.dtype)
        if isinstance(layer.weight, FourBit):
            output = layer.weight.linear(x, bias)
            return output.addmm_(*adapter[0]) if adapter else output
        weight = layer.weight.to(x.dtype)
        return self._generated(x, weight, bias, adapter) if generating else self.sum([(x, weight.T), *adapter], bias)

    def outputs(self, x: Tensor, layers: Sequence[Weights], scales: Sequence[float]) -> tuple[list[Tensor], Tensor]:
        """x: [rows, in]. Returns each layer's output, and the adapters' low-rank activations [rows, sum of ranks]."""
        stacked = stacked_a(layers, scales, x.dtype)
        low = x.new_empty(len(x), 0) if stacked is None else self.sum([(x, stacked.T)])
        outputs = []
        for layer, own_low in zip(layers, low.split(ranks_of(layers), dim=1), strict=True):
            adapter = [] if layer.b is None else [(own_low, layer.b.T.to(x.dtype).contiguous())]
            outputs.append(self.output(x, layer, adapter))
        return outputs, low

    def input_gradient(
        self, grads: Sequence[Tensor], layers: Sequence[Weights], scales: Sequence[float], needed: bool = True
    ) -> tuple[Tensor | None, Tensor]:
        """The gradients of the input, if it is needed, and of the low-rank activations."""
        pairs, dtype = list(zip(grads, layers, strict=True)), grads[0].dtype
        parts = [self.sum([(grad, layer.b.to(dtype))]) for grad, layer in pairs if layer.b is not None]
        grad_low = torch.cat(parts, dim=1) if parts else grads[0].new_empty(len(grads[0]), 0)
        if not needed:
            return None, grad_low
        of_base = ((grad, layer.weight.to(dtype)) for grad, layer in pairs)
        stacked = stacked_a(layers, scales, dtype)
        return self.sum(chain(of_base, [] if stacked is None else [(grad_low, stacked)])), grad_low

    def weight_gradients(
        self,
        grads: Sequence[Tensor],
        layers: Sequence[Weights],
        scales: Sequence[float],
        needed: Sequence[Weights],
        *saved: Tensor,
    ) -> list[Tensor | None]:
        """One layer's `Weights` after another's. `saved` is the input, the low-rank activations and their gradient."""
        x, low, grad_low = saved
        ranks = ranks_of(layers)
        flat: list[Tensor | None] = []
        of_a = self.sum([(grad_low.T, x)]).split(ranks)
        parts = zip(grads, needed, scales, low.split(ranks, dim=1), of_a, strict=True)
        for grad, need, scale, own_low, grad_a in parts:
            flat += Weights(
                weight=self.sum([(grad.T, x)]) if need.weight else None,
                bias=grad.sum(0) if need.bias else None,
                a=grad_a.float() * scale if need.a else None,
                b=self.sum([(own_low.T, grad)]).T if need.b else None,
            )
        return flat

    def _generated(self, rows: Tensor, weight: Tensor, bias: Tensor | None, adapter: list[Term]) -> Tensor:
        """`F.linear`, and an adapter's term if there is one.

        For the few rows of a generated token, BLAS spends most of its time copying the weight.
        """
        if len(rows) <= _FEW_ROWS and weight.numel() >= _LARGE_WEIGHT and _suits_onednn(rows):
            output = _by_onednn(rows, weight, bias)
            return output.addmm_(*adapter[0]) if adapter else output
        return self.sum([(rows, weight.T), *adapter], bias)


def _suits_onednn(rows: Tensor) -> bool:
    return rows.is_cpu and rows.dtype == torch.float32 and len(rows) > 0 and bool(mkldnn.is_available())


def _by_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return output
