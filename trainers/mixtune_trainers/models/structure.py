"""The parts of a model, found by their shape rather than their names.

Names mislead: `gate` is in routers, dense MLPs and attention compressors alike, and `experts` in shared experts too.
"""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mixtune_trainers.step.structure import stacks_of, unadapted

GROUPS = ("experts", "router", "shared_experts", "embeddings")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def find_groups(model: nn.Module) -> dict[str, set[str]]:
    """The names of the parameters in each of `GROUPS`. Takes a model without adapters that is not partitioned."""
    found: dict[str, list[nn.Module]] = {group: [] for group in GROUPS}
    for block in model.modules():
        experts, router, shared = _mixture(block)
        found["experts"] += experts
        found["router"] += router
        found["shared_experts"] += shared
    found["embeddings"] = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    found["embeddings"] += filter(None, [find_head(model)])
    return {group: _parameter_names(model, modules) for group, modules in found.items()}


def find_head(model: nn.Module) -> nn.Module | None:
    """The layer that makes logits."""
    if isinstance(model, PreTrainedModel) and isinstance(head := model.get_output_embeddings(), nn.Module):
        return head
    sizes = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    heads = [module for module in model.modules() if isinstance(module, nn.Linear) and module.out_features in sizes]
    return max(reversed(heads), key=lambda head: head.out_features, default=None)


def tower_parameters(model: nn.Module) -> set[str]:
    """The parameters that text never reaches: vision and audio towers, and their projectors."""
    if not isinstance(model, PreTrainedModel) or model.config.get_text_config() is model.config:
        return set()
    text = _parameter_names(model, [model.get_decoder(), *filter(None, [find_head(model)])])
    return _parameter_names(model, [model]) - text


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that an adapter can sit beside."""
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            parent_name, _, own_name = name.rpartition(".")
            if not _bypasses(model.get_submodule(parent_name), own_name) and _maps_rows_to_rows(module):
                layers[name] = module
    return layers


def stacked_experts(model: nn.Module) -> dict[str, nn.Module]:
    """The routed experts that an adapter can sit beside, and that can be quantised."""
    return {name: module for name, module in model.named_modules() if stacks_of(module) and unadapted(module) is module}


def adapted_weights(name: str, layer: nn.Module | None) -> dict[str, str]:
    """The weights that an adapter on this layer changes, each with the name under which PEFT keeps its A and B.

    Around experts PEFT puts one wrapper for each stack, the first innermost.
    """
    if not stacks_of(layer):
        return {f"{name}.weight": name}
    first, second = (own for own, _ in unadapted(layer).named_parameters() if own in stacks_of(layer))
    return {f"{name}.{first}": f"{name}.base_layer", f"{name}.{second}": name}


def changes_its_weight(layer: nn.Module) -> bool:
    """Whether this linear layer may do more than multiply by its weight, as ternary layers do."""
    source = type(layer).forward.__module__
    return not source.startswith(("torch.nn.", "transformers.models.", "transformers.pytorch_utils"))


def _bypasses(parent: nn.Module, name: str) -> bool:
    """These hand the layer's weight to a fused kernel, and never call the layer."""
    state_space = hasattr(parent, "A_log") and type(parent).__name__.endswith("Mixer")
    return isinstance(parent, nn.MultiheadAttention) or (state_space and name in ("out_proj", "x_proj", "dt_proj"))


def _maps_rows_to_rows(layer: nn.Module) -> bool:
    """False for subclasses that are block-diagonal projections or routers."""
    if not isinstance(layer, nn.Linear) or not type(layer).forward.__module__.startswith("transformers.models."):
        return True
    try:
        rows = layer(torch.empty(7, layer.in_features, dtype=layer.weight.dtype, device=layer.weight.device))
    except RuntimeError:
        return False
    return isinstance(rows, torch.Tensor) and rows.shape == (7, layer.out_features)


def _mixture(block: nn.Module) -> tuple[list[nn.Module], list[nn.Module], list[nn.Module]]:
    """A mixture has N experts, stacked in one tensor or in a list, beside a router whose matrix has N rows."""
    experts = [child for child in block.children() if _expert_count(unadapted(child))]
    if not experts or isinstance(block, nn.ModuleList | PreTrainedModel) or unadapted(block) is not block:
        return [], [], []
    count = _expert_count(unadapted(experts[0]))
    widths = {size for parameter in experts[0].parameters() for size in parameter.shape[-2:]}
    others = [child for child in block.children() if child not in experts and not isinstance(child, nn.Embedding)]
    routers = [
        child
        for child in others
        if any(p.ndim == 2 and p.shape[0] == count and p.shape[1] in widths for p in child.parameters())
    ]
    if not routers:
        return [], [], []
    router = min(routers, key=lambda child: sum(parameter.numel() for parameter in child.parameters()))
    # Some models keep experts and router directly in the decoder layer, beside its attention and norms.
    shared = [c for c in others if c is not router and not type(c).__name__.endswith(("Attention", "Norm"))]
    return experts, [router], shared


def _expert_count(module: nn.Module) -> int:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        alike = len(module) > 1 and len({type(child) for child in module.children()}) == 1
        return len(module) if alike and any(parameter.ndim == 2 for parameter in module.parameters()) else 0
    stacked = [parameter for parameter in module.parameters(recurse=False) if parameter.ndim == 3]
    return stacked[0].shape[0] if stacked and stacked[0].shape[0] > 1 and not isinstance(module, _CONVOLUTIONS) else 0


def _parameter_names(model: nn.Module, modules: list[nn.Module]) -> set[str]:
    inside = {id(parameter) for module in modules for parameter in module.parameters()}
    return {name for name, parameter in model.named_parameters(remove_duplicate=False) if id(parameter) in inside}
