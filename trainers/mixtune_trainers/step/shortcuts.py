"""The step's shortcuts, and how each is put into a model.

A shortcut replaces the `forward` of module instances. Modules, parameters and their names stay as they are.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mixtune_trainers.step.experts import experts_forward
from mixtune_trainers.step.kernels import Kernels
from mixtune_trainers.step.linear import adapter_of, is_four_bit, layer_forward
from mixtune_trainers.step.mlp import activation_of, mlp_forward
from mixtune_trainers.step.norm import norm_forward, norm_of
from mixtune_trainers.step.self_attention import is_rotary_attention, self_attention_forward
from mixtune_trainers.step.structure import layers_of, stacks_of

Context = Callable[[], AbstractContextManager[object]]


class Shortcut(Enum):
    """In the order in which they are checked. The value names it in a notice."""

    PACKING = "packing examples into one row"
    CHUNKED_LOSS = "making logits only at targets"
    LORA = "the fused LoRA layer"
    NORM = "the fused RMSNorm"
    MLP = "the fused MLP"
    EXPERTS = "the grouped experts"
    SELF_ATTENTION = "the fused attention block"
    TRIMMING = "computing a shared beginning once"
    LAST_LAYER = "running the last MLP only at targets"


# These need our attention function, which comes with packing.
NEED_PACKING = frozenset({Shortcut.SELF_ATTENTION, Shortcut.TRIMMING, Shortcut.LAST_LAYER})
# A kernel for a whole layer computes what these do, so it stands on their checks.
_OF_A_LAYER = frozenset({Shortcut.LORA, Shortcut.NORM, Shortcut.MLP, Shortcut.SELF_ATTENTION})


def fuse(model: nn.Module, shortcuts: Collection[Shortcut], kernels: Kernels) -> None:
    """Only inside the layers: a fused function reads its children's weights, which ZeRO-3 gathers a layer at a time."""
    layers = layers_of(model)
    for module in (module for layer in layers for module in layer.modules()):
        if fused := _fused_forward(module, shortcuts, kernels):
            module.forward = fused
    last_mlp = getattr(layers[-1], "mlp", None) if layers else None
    if Shortcut.LAST_LAYER in shortcuts and last_mlp is not None and activation_of(last_mlp):
        layers[-1].forward = partial(_last_layer_forward, layers[-1].forward, last_mlp)
        layers = layers[:-1]
    if kernels.whole_layer and _OF_A_LAYER.issubset(shortcuts):
        for layer in layers:
            layer.forward = kernels.whole_layer(layer) or layer.forward


def _fused_forward(module: nn.Module, shortcuts: Collection[Shortcut], kernels: Kernels) -> Callable[..., Any] | None:
    if (Shortcut.LORA in shortcuts and adapter_of(module)) or is_four_bit(module):
        return partial(layer_forward, module, kernels.products)
    if Shortcut.EXPERTS in shortcuts and stacks_of(module):
        return partial(experts_forward, module)
    if Shortcut.NORM in shortcuts and (norm := norm_of(module)):
        return partial(norm_forward, module, norm, kernels)
    if Shortcut.MLP in shortcuts and (activation := activation_of(module)):
        return partial(mlp_forward, module, activation, kernels)
    if Shortcut.SELF_ATTENTION in shortcuts and is_rotary_attention(module):
        return partial(_attention_forward, partial(self_attention_forward, module, kernels), module.forward)
    return None


def _attention_forward(fused: Callable[..., Any], own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (fused if "attend" in kwargs else own)(*args, **kwargs)


def _last_layer_forward(forward: Callable[..., Any], mlp: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """After the last attention no row reads another, so the rows without a target need no MLP."""
    if (rows := kwargs.get("target_rows")) is None:
        return forward(*args, **kwargs)

    def select(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].index_select(1, rows)

    def spread(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return output.new_zeros(1, args[0].shape[1], output.shape[2]).index_copy(1, rows, output)

    with mlp.register_forward_pre_hook(select), mlp.register_forward_hook(spread):
        return forward(*args, **kwargs)


def checkpoint_layers(model: nn.Module, kept: int, attention: Context) -> None:
    """Around `forward` and inside the module's hooks, so that ZeRO-3 sees each layer entered once.

    The last `kept` layers are left alone: their activations are freed before any other layer's are made again.
    """
    for layer in layers_of(model)[::-1][kept:]:
        layer.forward = partial(_checkpointed, layer.forward, attention)


def _checkpointed(forward: Callable[..., Any], attention: Context, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    again = attention if "attend" in kwargs else nullcontext
    layer = partial(forward, **kwargs)
    return checkpoint(layer, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), again()))
