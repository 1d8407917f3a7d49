"""Read the sizes that decide memory from a model without weights, by its structure alone."""

import math
from collections.abc import Iterable
from typing import Any

from torch import nn

from mixtune.spec import TuneSpec
from mixtune_trainers.models.build import count_parameters
from mixtune_trainers.models.quantize import quantizable
from mixtune_trainers.models.tuned import plain_name
from mixtune_trainers.sizing.memory import ModelSizes
from mixtune_trainers.step.mlp import activation_of
from mixtune_trainers.step.self_attention import is_rotary_attention
from mixtune_trainers.step.structure import layers_of, transformers_model

# The values that a layer saves for a token, over the inputs and outputs of its matrices. A model's own code saves
# more than those (norms, gates); the step's fused layers compute some of them again.
_SAVED_BY_OWN_CODE = 1.3
_SAVED_WHEN_FUSED = 0.8


def text_config(model: nn.Module) -> Any:
    """The language model's transformers config, or None for a user's own module."""
    base = transformers_model(model)
    return None if base is None else base.config.get_text_config()


def measure(model: nn.Module, tune: TuneSpec) -> ModelSizes:
    config = text_config(model)
    trainable, frozen = count_parameters(model)
    layers = layers_of(model) or [model]
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    gathers = [list(layer.parameters()) for layer in layers] + [[p] for p in model.parameters() if p not in in_layers]
    embeddings = [module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)]
    vocabulary, hidden = max(embeddings, default=(0, 0))
    shapes = {plain_name(name): parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}
    return ModelSizes(
        trainable=trainable,
        frozen=frozen,
        quantizable=sum(math.prod(shapes[f"{layer}.weight"]) for layer in quantizable(model)),
        quantized=tune.quantize == "4bit",
        trainable_in_fp32=tune.method == "lora",
        largest_gather=max(map(_count, gathers)),
        largest_trainable_gather=max(_count(p for p in gather if p.requires_grad) for gather in gathers),
        fused_experts=_count(parameter for parameter in in_layers if _is_fused_experts(parameter)),
        layers=len(layers),
        layer_activations=max(_activations(layer, config) for layer in layers),
        layer_input=hidden * getattr(config, "hc_mult", 1),  # Hyper-connections carry several residual streams.
        attention_heads=getattr(config, "num_attention_heads", 0),
        vocabulary=vocabulary,
        own_module=config is None,
    )


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _is_fused_experts(parameter: nn.Parameter) -> bool:
    return parameter.ndim == 3 and min(parameter.shape) > 1  # A depthwise convolution has a 1.


def _activations(layer: nn.Module, config: Any) -> int:
    fused = all(any(map(fusable, layer.modules())) for fusable in (is_rotary_attention, activation_of))
    return round((_SAVED_WHEN_FUSED if fused else _SAVED_BY_OWN_CODE) * _features(layer, config))


def _features(module: nn.Module, config: Any) -> float:
    """The inputs and outputs of the matrices that one token passes."""
    chosen = getattr(config, "num_experts_per_tok", None)
    own = sum(
        sum(parameter.shape) if parameter.ndim == 2 else (chosen or 2) * sum(parameter.shape[1:])
        for parameter in module.parameters(recurse=False)
        if parameter.ndim == 2 or _is_fused_experts(parameter)
    )
    # Adapters read their layer's input and add to its output, so they save next to nothing of their own.
    below = sum(_features(child, config) for name, child in module.named_children() if not name.startswith("lora_"))
    experts_as_modules = chosen and isinstance(module, nn.ModuleList) and len(module) > chosen
    return own + (below * chosen / len(module) if experts_as_modules else below)  # type: ignore[arg-type, operator]
