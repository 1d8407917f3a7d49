"""Read the sizes that decide memory from a model without weights, by its structure alone."""

import math
from collections.abc import Iterable
from typing import Any

from torch import nn

from mixtune.spec import TuneSpec
from mixtune_trainers.models.build import count_parameters
from mixtune_trainers.models.quantize import four_bit_weights
from mixtune_trainers.models.structure import find_head, stacked_experts
from mixtune_trainers.models.tuned import plain_name
from mixtune_trainers.sizing.activations import Activations, Growth
from mixtune_trainers.sizing.layout import DeviceKind
from mixtune_trainers.sizing.memory import ModelSizes
from mixtune_trainers.step.blocked_attention import KEEP_UP_TO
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


def measure(model: nn.Module, tune: TuneSpec, device: DeviceKind) -> ModelSizes:
    """Its activations are a guess, which can be three times too low. `count_activations` does better."""
    config = text_config(model)
    trainable, frozen = count_parameters(model)
    layers = layers_of(model) or [model]
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    gathers = [list(layer.parameters()) for layer in layers] + [[p] for p in model.parameters() if p not in in_layers]
    shapes = {plain_name(name): parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}
    small = [math.prod(shapes[name]) for name in four_bit_weights(model, tune)]
    head = find_head(transformers_model(model) or model)
    grouped = {parameter for experts in stacked_experts(model).values() for parameter in experts.parameters()}
    return ModelSizes(
        trainable=trainable,
        frozen=frozen,
        quantizable=sum(small),
        largest_quantizable=max(small, default=0),
        quantized=tune.quantize == "4bit",
        trainable_in_fp32=tune.method == "lora",
        largest_gather=max(map(_count, gathers)),
        largest_trainable_gather=max(_count(p for p in gather if p.requires_grad) for gather in gathers),
        trainable_head=_count(p for p in head.parameters() if p.requires_grad) if head and config else 0,
        viewed_experts=_count(parameter for parameter in in_layers - grouped if _is_fused_experts(parameter)),
        layers=len(layers),
        activations=_guessed(model, layers, config, device),
        own_module=config is None,
    )


def _guessed(model: nn.Module, layers: list[nn.Module], config: Any, device: DeviceKind) -> Activations:
    embeddings = [module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)]
    vocabulary, hidden = max(embeddings, default=(0, 0))
    values = max(_activations(layer, config) for layer in layers)
    if device == "cpu":  # There the attention weights of short examples are kept.
        values += getattr(config, "num_attention_heads", 0) * KEEP_UP_TO // 2
    layer = Growth(2 * values)
    layer_input = Growth(2 * hidden * getattr(config, "hc_mult", 1))  # Hyper-connections carry several streams.
    return Activations((layer,) * len(layers), (layer,), layer_input, layer_input, vocabulary, config is None)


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
