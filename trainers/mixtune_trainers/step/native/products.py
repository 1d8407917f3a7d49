"""Matrix products through `product.cpp`. What it cannot take goes to torch."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from mixtune_trainers.step.native.library import Library
from mixtune_trainers.step.products import Products, Term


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

    def generated(self, rows: Tensor, weight: Tensor, bias: Tensor | None, adapter: list[Term]) -> Tensor:
        return self.sum([(rows, weight.T), *adapter], bias)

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
