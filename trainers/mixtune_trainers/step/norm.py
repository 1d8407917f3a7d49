"""RMSNorm as one function, which keeps its input and one number a row."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixtune_trainers.step.kernels import Kernels
from mixtune_trainers.step.precision import without_autocast
from mixtune_trainers.step.structure import takes_one_argument


class Norm(NamedTuple):
    eps: float
    offset: float  # Gemma and others multiply by 1 + weight

    def gain(self, weight: Tensor) -> Tensor:
        return weight.float() + self.offset if self.offset else weight


def norm_of(module: nn.Module) -> Norm | None:
    """What an RMSNorm computes, found by trying it; None for any other module."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    names = [name for name, _ in module.named_parameters()]
    if not type(module).__name__.endswith("RMSNorm") or isinstance(module, nn.RMSNorm):
        return None
    if names != ["weight"] or not isinstance(eps, float) or not takes_one_argument(module):
        return None
    weight = torch.linspace(-1, 2, 8)
    probe = torch.linspace(-1, 3, 16).view(1, 2, 8) * eps**0.5  # So small that the place of eps shows.
    try:
        output = torch.func.functional_call(module, {"weight": weight}, probe)
    except (RuntimeError, ValueError):  # It depends on its own width, as a grouped norm does.
        return None
    for offset in (0.0, 1.0):
        if torch.allclose(output, F.rms_norm(probe, (8,), weight + offset, eps), atol=1e-5):
            return Norm(eps, offset)
    return None


def norm_forward(module: Any, norm: Norm, kernels: Kernels, x: Tensor) -> Tensor:
    function, rest = (_RmsNorm, [kernels]) if x.is_cpu else (_FusedRmsNorm, [])
    with without_autocast(x):
        output: Tensor = function.apply(x.reshape(-1, x.shape[-1]), module.weight, norm, *rest)  # type: ignore[no-untyped-call]
    return output.view(x.shape)


class _FusedRmsNorm(torch.autograd.Function):
    """torch's GPU kernels, which take an input and a weight of one dtype. Half precision would round 1 + w."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        gain = norm.gain(weight)
        made: list[Tensor] = torch.ops.aten._fused_rms_norm(x.to(gain.dtype).contiguous(), x.shape[1:], gain, norm.eps)
        output, inverse_rms = made
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.norm = norm
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        gain = ctx.norm.gain(weight)
        grad, x = (tensor.to(gain.dtype).contiguous() for tensor in (grads[0], x))
        needed = [True, ctx.needs_input_grad[1]]
        return *torch.ops.aten._fused_rms_norm_backward(grad, x, x.shape[1:], inverse_rms, gain, needed), None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: Norm, kernels: Kernels) -> Tensor:
        output, inverse_rms = kernels.norm(x, norm.gain(weight).float(), norm.eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.norm, ctx.kernels = norm, kernels
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        gain = ctx.norm.gain(weight).float()
        return *ctx.kernels.norm_backward(grads[0], x, gain, inverse_rms, ctx.needs_input_grad[1]), None, None
