"""Products with weights that are kept in four bits.

bitsandbytes' own layer holds a view of its weight until the backward pass, which under ZeRO-3 would keep every layer
gathered. The step's functions save the parameter itself, and read it through this class.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mixtune_trainers.imports import bitsandbytes


@dataclass(frozen=True)
class StackState:
    """The `quant_state` of stacked experts. They are quantised a few at a time: the kernels count in 32 bits."""

    shape: torch.Size
    parts: list[Any]


@dataclass(frozen=True)
class FourBit:
    codes: Tensor
    state: Any

    def to(self, dtype: torch.dtype) -> Tensor:
        """The values that the codes stand for."""
        dequantize = bitsandbytes().functional.dequantize_4bit
        if not isinstance(self.state, StackState):
            matrix: Tensor = dequantize(self.codes, self.state)
            return matrix.to(dtype)
        parts = self.state.parts
        values = self.codes.new_empty(self.state.shape, dtype=parts[0].dtype)
        rows = values.flatten(0, 1).split([part.shape[0] for part in parts])
        codes = self.codes.split([(part.shape.numel() + 1) // 2 for part in parts])
        for own_codes, part, own_rows in zip(codes, parts, rows, strict=True):
            own_rows.copy_(dequantize(own_codes, part))
        return values.to(dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Without a gradient. For few rows, as in generation, the kernel reads the codes directly."""
        output: Tensor = bitsandbytes().matmul_4bit(x, self.codes, self.state, bias=bias)
        return output


def quant_state_of(weight: Tensor) -> Any:
    return getattr(weight, "quant_state", None)


def readable(weight: Tensor, quant_state: Any) -> Tensor | FourBit:
    return weight if quant_state is None else FourBit(weight, quant_state)
