"""Experts that one worker's tokens reach and another's do not.

ZeRO 1 to 3 reduce gradients in the order in which they appear, so every worker must produce the same ones in the same
order. Experts that share one tensor do. Experts that are modules of their own do not, and the workers would hang.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def always_reach_experts(module: nn.Module, *, in_layer: bool = False) -> None:
    """Give every trainable expert a gradient in every backward pass. Experts are a list of modules inside a layer."""
    for child in module.children():
        if not (in_layer and isinstance(child, nn.ModuleList)):
            always_reach_experts(child, in_layer=in_layer or isinstance(child, nn.ModuleList | nn.Sequential))
        elif parameters := [parameter for parameter in child.parameters() if parameter.requires_grad]:
            module.register_forward_pre_hook(partial(_tie_to_input, parameters))


def _tie_to_input(parameters: list[nn.Parameter], _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return args  # No MoE block, which takes the hidden states first.
    hidden, *others = args
    for parameter in parameters:  # A chain, since that fixes the order.
        hidden = _Reach.apply(hidden, parameter)  # type: ignore[no-untyped-call]
    return hidden, *others


class _Reach(torch.autograd.Function):
    """The identity on `hidden`, which adds zero to the parameter's gradient after all that follows it has added."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, parameter: Tensor) -> Tensor:
        ctx.zeros = parameter.new_zeros(()).expand(parameter.shape)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.zeros
