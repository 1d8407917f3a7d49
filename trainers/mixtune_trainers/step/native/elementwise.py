"""The functions of `step/kernels.py` through `elementwise.cpp`. Each leaves to torch what the C++ cannot take."""

import torch
from torch import Tensor

from mixtune_trainers.step.kernels import EAGER, Activation
from mixtune_trainers.step.native.library import Library

ROWS_A_SUM = 64


def rotate(library: Library, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rows, _, dim = states.shape
    if not library.takes(states, cos, sin) or (cos.shape, sin.shape) != ((rows, 1, dim), (rows, 1, dim / 2)):
        return EAGER.rotate(states, cos, sin)
    output = states.new_empty(states.shape)
    library.call("rotate", states.dtype, states.contiguous(), cos.contiguous(), sin.contiguous(), output, *states.shape)
    return output


def gated(library: Library, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if not library.takes(gate, up) or gate.shape != up.shape:
        return EAGER.gated(gate, up, activation)
    output = gate.new_empty(gate.shape)
    library.call("gated", gate.dtype, gate.contiguous(), up.contiguous(), output, *_rows(gate), activation != "silu")
    return output


def gated_backward(
    library: Library, grad: Tensor, gate: Tensor, up: Tensor, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    if not library.takes(grad, gate, up) or not grad.shape == gate.shape == up.shape:
        return EAGER.gated_backward(grad, gate, up, activation)
    grad, gate, up = grad.contiguous(), gate.contiguous(), up.contiguous()
    grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
    library.call("gated_backward", gate.dtype, grad, gate, up, grad_gate, grad_up, *_rows(gate), activation != "silu")
    return grad_gate, grad_up, grad


def cross_entropy(
    library: Library, logits: Tensor, labels: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    rows, width = logits.shape
    fits = logits.is_contiguous() and labels.shape == (rows,) and labels.dtype == torch.int64
    if softcap or not (library.takes(logits) and fits and 0 <= labels.min() <= labels.max() < width):
        return EAGER.cross_entropy(logits, labels, scale, softcap)
    losses = logits.new_empty(rows, dtype=torch.float32)
    library.call("cross_entropy", logits.dtype, logits, labels.contiguous(), losses, rows, width, float(scale))
    return losses, logits


def norm(library: Library, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if not library.takes(x) or gain.shape != x.shape[1:]:
        return EAGER.norm(x, gain, eps)
    output, inverse_rms = x.new_empty(x.shape), gain.new_empty(x.shape[0], 1)
    library.call("norm", x.dtype, x.contiguous(), gain.contiguous(), output, inverse_rms, *x.shape, eps)
    return output, inverse_rms


def norm_backward(
    library: Library, grad: Tensor, x: Tensor, gain: Tensor, inverse_rms: Tensor, for_gain: bool
) -> tuple[Tensor, Tensor | None]:
    if not library.takes(grad, x) or gain.shape != x.shape[1:]:
        return EAGER.norm_backward(grad, x, gain, inverse_rms, for_gain)
    rows, width = x.shape
    grad_x, sums = x.new_empty(x.shape), sums_for_gain(rows, width) if for_gain else None
    inputs = (one.contiguous() for one in (grad, x, gain, inverse_rms))
    library.call("norm_backward", x.dtype, *inputs, grad_x, sums, rows, width, ROWS_A_SUM, None)
    return grad_x, None if sums is None else sums.sum(0)


def sums_for_gain(rows: int, width: int) -> Tensor:
    return torch.zeros(-(-rows // ROWS_A_SUM), width, dtype=torch.float32)


def _rows(tensor: Tensor) -> tuple[int, int]:
    return tensor.shape[:-1].numel(), tensor.shape[-1]
