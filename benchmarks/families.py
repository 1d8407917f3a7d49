"""The shapes of the models that people tune, from their published sizes, and random models of those shapes."""

import copy
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune_trainers.imports import peft_without_bitsandbytes
from mixtune_trainers.step.structure import stacks_of


def _decoder(kind: str, layers: int, width: int, mlp: int, heads: tuple[int, int, int], words: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": words}
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": kind, "max_position_embeddings": 131072, **sizes, **attention}


def _experts(count: int, chosen: int, width: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


def _long_rope(pairs: int, length: int) -> dict[str, Any]:
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1.0 + index for index in range(pairs)]}
    rope = {"rope_type": "longrope", "partial_rotary_factor": 0.75, "original_max_position_embeddings": length}
    return {"rope_parameters": rope | factors, "original_max_position_embeddings": length}


_DELTA_RULE = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_TIED = {"tie_word_embeddings": True}

# Of the part that reads text. What is not named is the default of the config's class.
MODELS = {
    "Llama 3.1 8B": _decoder("llama", 32, 4096, 14336, (32, 8, 128), 128256),
    "Llama 3.1 70B": _decoder("llama", 80, 8192, 28672, (64, 8, 128), 128256),
    "Qwen3 8B": _decoder("qwen3", 36, 4096, 12288, (32, 8, 128), 151936),
    "Qwen3 30B-A3B": _decoder("qwen3_moe", 48, 2048, 6144, (32, 4, 128), 151936) | _experts(128, 8, 768),
    "Qwen3-Next 80B-A3B": _decoder("qwen3_next", 48, 2048, 5120, (16, 2, 256), 151936)
    | _experts(512, 10, 512)
    | _DELTA_RULE
    | {"shared_expert_intermediate_size": 512},
    "Qwen3.5 9B": _decoder("qwen3_5_text", 32, 4096, 12288, (16, 4, 256), 248320) | _DELTA_RULE,
    "gpt-oss-20b": _decoder("gpt_oss", 24, 2880, 2880, (64, 8, 64), 201088)
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128},
    "Gemma 3 12B": _decoder("gemma3_text", 48, 3840, 15360, (16, 8, 256), 262208) | _TIED | {"sliding_window": 1024},
    "Mistral Small 3.1": _decoder("mistral", 40, 5120, 32768, (32, 8, 128), 131072) | {"sliding_window": None},
    "Phi-4-mini": _decoder("phi3", 32, 3072, 8192, (24, 8, 128), 200064) | _TIED | _long_rope(48, 4096),
}

_FEWER = {"vocab_size": 32768, "num_experts": 16, "num_local_experts": 8}
_TINY = {
    **_decoder("", 2, 32, 64, (4, 2, 8), 384),
    **_experts(4, 2, 16),
    **dict(zip(_DELTA_RULE, (2, 4, 8, 8), strict=True)),
    **_long_rope(3, 32),
    "num_local_experts": 4,
    "shared_expert_intermediate_size": 16,
    "sliding_window": 8,
}
del _TINY["model_type"]


def two_layers(name: str, *, tiny: bool = False) -> dict[str, Any]:
    """One of each kind. Unless tiny they have their real width, but there are fewer experts and words."""
    shape = MODELS[name]
    kinds = list(dict.fromkeys(getattr(config_of(shape), "layer_types", None) or []))
    smaller = {key: value for key, value in (_TINY if tiny else _FEWER).items() if shape.get(key)}
    spread = {"initializer_range": 0.1} if tiny else {}  # Enough that a fault in attention moves the logits.
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return (
        shape
        | smaller
        | spread
        | tokens
        | {"num_hidden_layers": 2}
        | ({"layer_types": (kinds * 2)[:2]} if kinds else {})
    )


def config_of(shape: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**copy.deepcopy(shape))


def random_model(shape: dict[str, Any], device: torch.device, dtype: torch.dtype, *, lora: bool = True) -> Any:
    """With `lora`, every linear layer and the routed experts have adapters of rank 16."""
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config_of(shape), dtype=dtype)
        if not lora:
            return model.train()
        inside = dict(model.get_decoder().layers.named_modules(prefix="model.layers"))
        linear = [name for name, module in inside.items() if type(module) is torch.nn.Linear]
        stacks = [f"{name}.{stack}" for name, module in inside.items() for stack in stacks_of(module)]
        config = LoraConfig(r=16, lora_alpha=32, target_modules=linear, target_parameters=stacks or None)
        with peft_without_bitsandbytes():
            model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At zero, A would get no gradient.
            torch.nn.init.normal_(parameter, std=0.01)
    return model.train()
