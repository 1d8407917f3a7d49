"""The step's matrix products, through torch. Autograd sees none of them."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.backends import mkldnn

Term = tuple[Tensor, Tensor]

CPU_CACHED_VALUES = 2**20
_FEW_ROWS, _LARGE_WEIGHT = 128, 2**18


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

    def generated(self, rows: Tensor, weight: Tensor, bias: Tensor | None, adapter: list[Term]) -> Tensor:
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
