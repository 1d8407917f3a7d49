"""A small random fp32 copy of a model, on which a wrong shortcut shows within a few dozen tokens.

It has every kind of layer that the model has. Whatever acts only on long inputs or large values (windows, RoPE's
original length, caps) is shrunk until it acts on short and ordinary ones.
"""

import copy
import re
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from mixtune_trainers.imports import peft_without_bitsandbytes
from mixtune_trainers.step.structure import decoder_of, layers_of, stacks_of, transformers_model

VOCABULARY = 128
MAX_PARAMETERS = 200_000_000

_HEADS = 4
_SHORT = 12  # Between the lengths of the examples that the check runs.
_UPPER_LIMITS = {
    r"vocab_size.*": VOCABULARY,
    r".*intermediate_size.*|n_inner|ffn_dim|ffn_hidden_size": 64,
    r"[qo]_lora_rank|kv_lora_rank": 32,
    r"n_routed_experts|num_(local_)?experts": 8,
    r"num_experts_per_tok|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"o_groups|index_n_heads|linear_num_(key|value)_heads": _HEADS,
    r"sliding_window|window_size|attention_chunk_size|floor_scale": _SHORT,
    r"original_max_position_embeddings": _SHORT,
    r".*soft_?cap.*|clip_qkv|swiglu_limit": 1.0,
}


def miniature(model: nn.Module) -> nn.Module:
    """The copy has adapters if `model` has, and otherwise trains every parameter."""
    base: Any = transformers_model(model)
    config = _small_config(base.config, max([1, *layer_kinds(model)]) + 1)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in type(base)(copy.deepcopy(config)).parameters())
    if size > MAX_PARAMETERS:
        raise NotImplementedError(f"its smallest copy still has {size:,} parameters")
    with torch.device("cpu"):
        small: nn.Module = type(base)(config).float()
    if any(isinstance(module, LoraLayer) for module in model.modules()):
        _add_adapters(small, on_experts=any(isinstance(one, LoraLayer) and stacks_of(one) for one in model.modules()))
    _randomise(small)
    return small.eval()


def layer_kinds(model: nn.Module) -> list[int]:
    """For each layer, the index of the first that is built and set up like it."""
    lists = _per_layer_lists(decoder_of(model).config).values()
    kinds = [(_switches(layer), [values[at : at + 1] for values in lists]) for at, layer in enumerate(layers_of(model))]
    return [kinds.index(kind) for kind in kinds]


def _switches(layer: nn.Module) -> list[tuple[object, ...]]:
    """The layer's classes, and those of their attributes that could choose a branch."""
    switches: list[tuple[object, ...]] = [(type(module),) for module in layer.modules()]
    for module in layer.modules():
        for name, value in vars(module).items():
            flag = isinstance(value, str | None) or (isinstance(value, int) and value in (0, 1))
            if flag and not name.startswith("_") and name != "layer_idx":
                switches.append((name, value))
    return switches


def _per_layer_lists(config: Any) -> dict[str, list[object]]:
    lists = {name: value for name, value in vars(config).items() if isinstance(value, list) and "layer" in name}
    return {name: values for name, values in lists.items() if len(values) == config.num_hidden_layers}


def _small_config(original: Any, layers: int) -> Any:
    config = copy.deepcopy(original)
    text = config.get_text_config()
    _keep_first_layers(text, layers)
    _narrow(text)
    _shrink_rope(text)
    for name, value in list(vars(text).items()):
        limit = next((limit for pattern, limit in _UPPER_LIMITS.items() if re.fullmatch(pattern, name)), None)
        if limit is not None and type(value) in (int, float) and value > limit:
            setattr(text, name, type(value)(limit))
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            setattr(text, name, 0)
    for tower in (getattr(config, name, None) for name in config.sub_configs):
        if tower is not text and tower is not None:
            _shrink_tower(tower)
    config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    return config


def _shrink_tower(config: Any) -> None:
    """Text never reaches it, so it only has to be built."""
    if hasattr(config, "num_hidden_layers"):
        _keep_first_layers(config, 1)
    for name, limit in (("depth", 1), ("intermediate_size", 64), ("out_hidden_size", 64)):
        if type(vars(config).get(name)) is int:
            setattr(config, name, min(limit, vars(config)[name]))


def _keep_first_layers(config: Any, count: int) -> None:
    if count < config.num_hidden_layers:
        for name, values in _per_layer_lists(config).items():
            setattr(config, name, values[:count])
        config.num_hidden_layers = count


def _narrow(config: Any) -> None:
    """Fewer heads of the same width: RoPE's tables and the kernels' limits depend on that width."""
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int) or heads <= _HEADS:
        return
    if kv_heads := getattr(config, "num_key_value_heads", None):
        config.num_key_value_heads = _HEADS if kv_heads == heads else min(kv_heads, _HEADS // 2)
    config.hidden_size = config.hidden_size // heads * _HEADS
    config.num_attention_heads = _HEADS


def _shrink_rope(config: Any) -> None:
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if "original_max_position_embeddings" in rope:
            rope["original_max_position_embeddings"] = _SHORT
        if "dynamic" in rope.get("rope_type", ""):
            config.max_position_embeddings = _SHORT


def _add_adapters(model: nn.Module, *, on_experts: bool) -> None:
    inside = {module for layer in layers_of(model) for module in layer.modules()}
    targets = {name: module for name, module in model.named_modules() if module in inside}
    stacks = [f"{name}.{stack}" for name, module in targets.items() for stack in stacks_of(module) if on_experts]
    targets = {name: module for name, module in targets.items() if type(module) in (nn.Linear, Conv1D)}
    transposed = any(isinstance(module, Conv1D) for module in targets.values())
    config = LoraConfig(
        r=4, lora_alpha=2, target_modules=list(targets), target_parameters=stacks or None, fan_in_fan_out=transposed
    )
    with peft_without_bitsandbytes():
        inject_adapter_in_model(config, model)


@torch.no_grad()
def _randomise(model: nn.Module) -> None:
    """Activations of order 1 everywhere. With the usual small weights attention is uniform and caps do nothing."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
