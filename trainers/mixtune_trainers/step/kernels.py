"""The element-wise work between the matrix products, written to pass over memory as seldom as it can.

`compute.compile` compiles these few functions and not whole layers. That takes the same time whatever the model,
serves every pack length, and leaves ZeRO-3's hooks alone. None of them is seen by autograd.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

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
    """The gradients of `gate` and `up`, and the product made again."""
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


@dataclass(frozen=True)
class Kernels:
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    gated: Callable[[Tensor, Tensor, Activation], Tensor]
    gated_backward: Callable[[Tensor, Tensor, Tensor, Activation], tuple[Tensor, Tensor, Tensor]]
    cross_entropy: Callable[[Tensor, Tensor, float, float | None], tuple[Tensor, Tensor]]


EAGER = Kernels(rotate, gated, gated_backward, cross_entropy)


@functools.cache
def compiled() -> Kernels:
    return Kernels(**{name: torch.compile(kernel, dynamic=True) for name, kernel in vars(EAGER).items()})
