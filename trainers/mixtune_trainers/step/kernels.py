"""The element-wise work between the matrix products, written to pass over memory as seldom as it can.

`compute.compile` compiles a few functions and not whole layers. That takes the same time whatever the model, serves
every pack length, and leaves ZeRO-3's hooks alone. None of them is seen by autograd.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixtune_trainers.step.packing import Segments
from mixtune_trainers.step.products import Products

Activation = Literal["silu", "gelu_tanh"]


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE. states: [rows, heads, dim]; cos: [rows, 1, dim]; sin: [rows, 1, dim / 2]."""
    half = sin.shape[-1]
    rotated = states * cos
    rotated[..., :half].addcmul_(states[..., half:], sin, value=-1)
    rotated[..., half:].addcmul_(states[..., :half], sin)
    return rotated


def activate(gate: Tensor, activation: Activation) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return activate(gate, activation).mul_(up)


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gate` and `up`, and the product made again. This may overwrite `grad`."""
    activated = activate(gate, activation)
    grad_gate = grad * up
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad_gate, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad_gate, gate, approximate="tanh")
    grad_up = grad * activated
    return grad_gate, grad_up, activated.mul_(up)


def cross_entropy(logits: Tensor, labels: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient of their sum. logits: [rows, vocabulary], which this may overwrite."""
    scores = logits.float()
    if scale != 1:
        scores.mul_(scale)
    slope = None
    if softcap:
        slope = 1 - scores.div_(softcap).tanh_().square()
        scores.mul_(softcap)
    at = labels[:, None]
    chosen = scores.sub_(scores.amax(-1, keepdim=True)).gather(1, at)
    total = scores.exp_().sum(-1, keepdim=True)
    grad = scores.scatter_add_(1, at, -total).mul_(scale / total)
    if slope is not None:
        grad.mul_(slope)
    return (total.log() - chosen).squeeze(1), grad.to(logits.dtype)


def norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """RMSNorm on a CPU, and 1 / rms of each row. x: [rows, width]; `gain` is in fp32."""
    exact = x.float()
    squares = torch.linalg.vector_norm(exact, dim=1, keepdim=True).square_()
    inverse_rms = squares.div_(x.shape[1]).add_(eps).rsqrt_()
    return (exact * inverse_rms).mul_(gain).to(x.dtype), inverse_rms


def norm_backward(
    grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor, for_gain: bool
) -> tuple[Tensor, Tensor | None]:
    """With r = 1 / rms(x) and y = x r w:  dx = g w r - x r^3 mean(g w x)  and  dw = sum over rows of g x r."""
    grad, x = grad.float(), x.float()
    product = grad * x
    grad_gain = (inverse_rms.T @ product).squeeze(0) if for_gain else None
    correction = (product @ gain).unsqueeze(1) * inverse_rms.pow(3) / -x.shape[1]
    return torch.mul(grad, gain, out=product).mul_(inverse_rms).addcmul_(x, correction), grad_gain


@dataclass(frozen=True)
class Kernels:
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    gated: Callable[[Tensor, Tensor, Activation], Tensor]
    gated_backward: Callable[[Tensor, Tensor, Tensor, Activation], tuple[Tensor, Tensor, Tensor]]
    cross_entropy: Callable[[Tensor, Tensor, float, float | None], tuple[Tensor, Tensor]]
    norm: Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]
    norm_backward: Callable[[Tensor, Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]
    products: Products
    attend: Callable[[Tensor, Tensor, Tensor, Segments, float], Tensor | None] | None = None
    """Plain causal attention, which autograd does see. It returns None for tensors that it cannot take."""
    whole_layer: Callable[[nn.Module], Callable[..., Any] | None] | None = None
    """Gives a decoder layer's forward pass in one piece, or None if it has none for that layer."""


EAGER = Kernels(rotate, gated, gated_backward, cross_entropy, norm, norm_backward, Products())


@functools.cache
def by_torch_compile() -> Kernels:
    functions: list[Callable[..., Any]] = [rotate, gated, gated_backward, cross_entropy]
    made: dict[str, Any] = {one.__name__: torch.compile(one, dynamic=True) for one in functions}
    return replace(EAGER, **made)
