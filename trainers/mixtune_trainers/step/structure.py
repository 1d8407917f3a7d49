"""Find a model's parts by their shape, never by the model's name."""

import inspect
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel


def transformers_model(model: Any) -> Any | None:
    """The transformers model under any adapters, or None for a user's own module."""
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    return base if isinstance(base, PreTrainedModel) else None


def decoder_of(model: nn.Module) -> Any:
    """The part that reads text. It leaves out a vision tower."""
    base = transformers_model(model)
    return model if base is None else base.get_decoder()


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks: the members of the list that holds the most tensors."""
    lists = [module for module in decoder_of(model).modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    largest = max(lists, key=lambda members: len(list(members.parameters())), default=nn.ModuleList())
    return [layer for layer in largest.children() if next(layer.parameters(), None) is not None]


def routers_of(model: nn.Module) -> list[nn.Module]:
    """The modules whose logits go into the model's balancing loss."""
    recorders = (getattr(decoder_of(model), "_can_record_outputs", None) or {}).get("router_logits", [])
    routers: list[nn.Module] = []
    for recorder in recorders if isinstance(recorders, list) else [recorders]:
        kind, place = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
        if not isinstance(kind, type):
            continue
        routers += [
            module
            for name, module in decoder_of(model).named_modules()
            if issubclass(type(module), kind) and place in name
        ]
    return routers


def unadapted(module: Any) -> Any:
    """The module under any adapters."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def stacks_of(module: Any) -> tuple[str, ...]:
    """For routed experts in transformers' common form, the names of their two stacked matrices. Else nothing."""
    experts = unadapted(module)
    if not all(hasattr(experts, name) for name in ("has_gate", "is_transposed", "num_experts", "down_proj")):
        return ()
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def has_sinks(model: nn.Module) -> bool:
    """Whether attention has a learned score for attending to nothing."""
    return any("sink" in name for name, _ in decoder_of(model).named_parameters())


def has_only(module: nn.Module, children: set[str]) -> bool:
    """Whether these are the module's children, and it has no parameter of its own."""
    return {name for name, _ in module.named_children()} == children and not list(module.parameters(recurse=False))


def takes_one_argument(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def head_dim(model: nn.Module) -> int:
    config = decoder_of(model).config
    width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return int(width or config.hidden_size // config.num_attention_heads)
