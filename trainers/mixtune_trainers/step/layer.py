"""Finds the decoder layers that are no more than their blocks, which a kernel may then run in one piece."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mixtune_trainers.step import linear
from mixtune_trainers.step.kernels import Activation
from mixtune_trainers.step.mlp import activation_of
from mixtune_trainers.step.norm import Norm, norm_of
from mixtune_trainers.step.self_attention import PROJECTIONS
from mixtune_trainers.step.structure import has_only, unadapted


class PlainLayer(NamedTuple):
    """middle = x + attention(norm(x)), then middle + mlp(norm(middle)). No projection has a bias."""

    attention: Any
    projections: list[nn.Module]  # q, k, v, o, gate, up, down
    norms: list[tuple[Any, Norm]]
    activation: Activation


def plain_layer(layer: Any) -> PlainLayer | None:
    if not has_only(layer, {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}):
        return None
    attention, mlp, activation = layer.self_attn, layer.mlp, activation_of(layer.mlp)
    modules = layer.input_layernorm, layer.post_attention_layernorm
    norms = [(module, norm) for module in modules if (norm := norm_of(module))]
    if not (activation and len(norms) == 2 and has_only(attention, set(PROJECTIONS))):
        return None
    projections = [*(getattr(attention, name) for name in PROJECTIONS), mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    if not all(map(_is_plain, projections)) or not _adds_its_blocks(layer):
        return None
    return PlainLayer(attention, projections, norms, activation)


def _is_plain(projection: nn.Module) -> bool:
    base = unadapted(projection)
    return linear.fusable(projection) and type(base) is nn.Linear and base.bias is None


def _adds_its_blocks(layer: Any) -> bool:
    """Found by running the layer's own code, as in training, around stand-ins for its blocks."""
    x, passed = torch.linspace(-1, 2, 64).view(1, 8, 8), {"attend": object(), "position_embeddings": object()}

    def attention(hidden_states: Tensor, **others: object) -> tuple[Tensor, None]:
        return hidden_states.sin() * all(others.get(name) is value for name, value in passed.items()), None

    stand_ins: dict[str, Callable[..., object]] = {
        "input_layernorm": torch.exp,
        "self_attn": attention,
        "post_attention_layernorm": torch.atan,
        "mlp": torch.cos,
    }
    with patch.dict(layer._modules, stand_ins), patch.object(layer, "training", True):
        try:
            output = layer.forward(x, **passed)
        except Exception:  # It wants more of its blocks than the plain layer does.
            return False
    middle = x + x.exp().sin()
    return isinstance(output, Tensor) and torch.equal(output, middle + middle.atan().cos())
