"""The gated MLP, down(activation(gate(x)) * up(x)), as one function.

It keeps two of the four wide activations that autograd would keep, and makes the other two again in the backward pass.
"""

import typing
from typing import Any

import torch
from torch import Tensor

from mixtune_trainers.step import linear
from mixtune_trainers.step.kernels import Activation, Kernels, activate
from mixtune_trainers.step.precision import compute_dtype, without_autocast
from mixtune_trainers.step.structure import has_only, takes_one_argument

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

# The backward pass holds five wide tensors at once, so a long pack goes through in parts.
CPU_ROWS = 2048
GPU_ROWS = 16384


def activation_of(module: Any) -> Activation | None:
    """The activation of a gated MLP that can be fused; None for any other module."""
    if not (has_only(module, {*_PROJECTIONS, "act_fn"}) and takes_one_argument(module)):
        return None
    if not all(linear.fusable(getattr(module, name)) for name in _PROJECTIONS) or list(module.act_fn.parameters()):
        return None
    probe = torch.linspace(-4, 4, 17)
    for activation in typing.get_args(Activation):
        if torch.allclose(module.act_fn(probe.clone()), activate(probe, activation), atol=1e-6):
            return typing.cast(Activation, activation)
    return None


def mlp_forward(module: Any, activation: Activation, kernels: Kernels, x: Tensor) -> Tensor:
    limit = CPU_ROWS if x.is_cpu else GPU_ROWS
    if linear.watcher.get() or (linear.FixedWeights.current.get() and x.shape[:-1].numel() <= limit):
        gate, up = linear.project(x, [module.gate_proj, module.up_proj], kernels.products)
        return linear.project(kernels.gated(gate, up, activation), [module.down_proj], kernels.products)[0]
    rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(x))
    tensors, constants = linear.weights_of([getattr(module, name) for name in _PROJECTIONS])
    with without_autocast(x):
        parts = rows.split(limit) if len(rows) > limit else [rows]
        outputs: list[Tensor] = [_GatedMlp.apply(part, activation, kernels, constants, *tensors) for part in parts]  # type: ignore[no-untyped-call]
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return output.view(*x.shape[:-1], output.shape[1])


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        activation: Activation,
        kernels: Kernels,
        constants: linear.Constants,
        *tensors: Tensor | None,
    ) -> Tensor:
        layers, scales, products = constants.layers(tensors), constants.scales, kernels.products
        (gate, up), low_in = products.outputs(x, layers[:2], scales[:2])
        (output,), low_out = products.outputs(kernels.gated(gate, up, activation), layers[2:], scales[2:])
        ctx.save_for_backward(x, gate, up, low_in, low_out, *tensors)
        ctx.activation, ctx.kernels, ctx.constants = activation, kernels, constants
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, low_in, low_out, *tensors = ctx.saved_tensors
        layers, scales = ctx.constants.layers(tensors), ctx.constants.scales
        needed, products = linear.by_layer(ctx.needs_input_grad[4:]), ctx.kernels.products

        grad_product, grad_low = products.input_gradient(grads, layers[2:], scales[2:])
        *wide, product = ctx.kernels.gated_backward(grad_product, gate, up, ctx.activation)
        of_down = products.weight_gradients(grads, layers[2:], scales[2:], needed[2:], product, low_out, grad_low)
        del grad_product, product

        grad_x, grad_low = products.input_gradient(wide, layers[:2], scales[:2], ctx.needs_input_grad[0])
        of_gate_and_up = products.weight_gradients(wide, layers[:2], scales[:2], needed[:2], x, low_in, grad_low)
        return grad_x, None, None, None, *of_gate_and_up, *of_down
