"""QLoRA: the frozen linear layers and experts in four bits (NF4 with double quantisation), through bitsandbytes."""

import importlib.util

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mixtune.errors import UserError
from mixtune.spec import TuneSpec
from mixtune_trainers.imports import bitsandbytes
from mixtune_trainers.models import structure
from mixtune_trainers.models.tuned import plain_name
from mixtune_trainers.step.four_bit import FourBit, StackState
from mixtune_trainers.step.structure import stacks_of

_MOST_AT_ONCE = 2**28


def four_bit_weights(model: nn.Module, tune: TuneSpec) -> set[str]:
    """What `tune.quantize` shrinks or would shrink, by the names without adapters, once `requires_grad` is set."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    experts = structure.stacked_experts(model) if tune.quantize_experts else {}
    stacks = {f"{name}.{stack}": getattr(own, stack) for name, own in experts.items() for stack in stacks_of(own)}
    frozen = {plain_name(name) for name, stack in stacks.items() if not stack.requires_grad}
    return frozen | {f"{layer}.weight" for layer in _linear_layers(model)}


def _linear_layers(model: nn.Module) -> list[str]:
    head = structure.find_head(model)
    head = getattr(head, "token_adapter", head)
    head = getattr(head, "base_layer", head)
    kept = structure.find_groups(model)["router"] | structure.tower_parameters(model)
    return [
        plain_name(f"{name}.").rstrip(".")
        for name, layer in structure.linear_layers(model).items()
        if type(layer) in (nn.Linear, Conv1D)
        and layer is not head
        and f"{name}.weight" not in kept
        and not any(parameter.requires_grad for parameter in layer.parameters())
    ]


def check_quantizable(model: nn.Module, tune: TuneSpec) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("tune.quantize needs bitsandbytes: pip install 'mixtune[quantize]'", "tune.quantize")
    if not four_bit_weights(model, tune):
        raise UserError("This model has no plain linear layer to quantise. Remove tune.quantize.", "tune.quantize")


def swap_in_4bit(model: nn.Module, name: str, dtype: torch.dtype) -> bool:
    """Replaces one empty layer, under its adapter if it has one. Returns whether its weight is stored transposed."""
    outer = model.get_submodule(name)
    layer = getattr(outer, "base_layer", outer)
    transposed = isinstance(layer, Conv1D)
    inputs, outputs = layer.weight.shape if transposed else layer.weight.shape[::-1]  # type: ignore[index,misc]
    small = bitsandbytes().nn.Linear4bit(
        inputs, outputs, layer.bias is not None, dtype, quant_type="nf4", device="meta"
    )
    small.support_avx512bf16_for_cpu = False  # Or evaluation repacks the weight into a form that cannot train.
    model.set_submodule(name if layer is outer else f"{name}.base_layer", small.requires_grad_(False))
    for part in outer.modules():
        if hasattr(part, "fan_in_fan_out"):
            part.fan_in_fan_out = False  # type: ignore[assignment]
    return transposed


def through_4bit(weight: Tensor) -> Tensor:
    """The values that a layer filled with `weight` stands for."""
    if weight.ndim == 3:
        return _stack_in_4bit(weight, weight.device, weight.dtype).to(weight.dtype)
    functional = bitsandbytes().functional
    packed = functional.quantize_4bit(weight.contiguous(), quant_type="nf4", compress_statistics=True)
    values: Tensor = functional.dequantize_4bit(*packed)
    return values


def stack_parameter(stack: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    """Stacked experts in four bits. Only the step's own forward pass can read them."""
    small = _stack_in_4bit(stack, device, dtype)
    parameter = nn.Parameter(small.codes, requires_grad=False)
    parameter.quant_state = small.state  # type: ignore[attr-defined]
    return parameter


def _stack_in_4bit(stack: Tensor, device: torch.device, dtype: torch.dtype) -> FourBit:
    quantize = bitsandbytes().functional.quantize_4bit
    parts = (part.to(device, dtype).flatten(0, 1) for part in stack.split(max(1, _MOST_AT_ONCE // stack[0].numel())))
    packed = [quantize(part.contiguous(), quant_type="nf4", compress_statistics=True) for part in parts]
    return FourBit(torch.cat([codes for codes, _ in packed]), StackState(stack.shape, [state for _, state in packed]))


def fill_4bit(layer: nn.Module, weight: Tensor) -> Tensor:
    """Quantises `weight` into the layer, and returns the values that the layer now stands for."""
    small = bitsandbytes().nn.Params4bit(weight.contiguous(), quant_type="nf4", module=layer).to(weight.device)
    layer.weight = small
    values: Tensor = bitsandbytes().functional.dequantize_4bit(small.data, small.quant_state)
    return values
