"""The self-attention block of Llama and its many relatives, with q, k and v projected together and RoPE by hand."""

from typing import Any

import torch
from torch import Tensor, nn

from mixtune_trainers.step.attention import Attend
from mixtune_trainers.step.kernels import Kernels
from mixtune_trainers.step.linear import project
from mixtune_trainers.step.structure import has_only

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


def is_rotary_attention(module: nn.Module) -> bool:
    return has_only(module, {*PROJECTIONS}) or has_only(module, {*PROJECTIONS, "q_norm", "k_norm"})


def options_of(module: Any) -> dict[str, Any]:
    """What the block tells its attention function."""
    return {
        "dropout": module.attention_dropout if module.training else 0.0,
        "scaling": module.scaling,
        "sliding_window": getattr(module, "sliding_window", getattr(module.config, "sliding_window", None)),
        "softcap": getattr(module, "attn_logit_softcapping", None),
    }


def self_attention_forward(
    module: Any,
    kernels: Kernels,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    attend: Attend,
    **_: Any,
) -> tuple[Tensor, None]:
    projected = project(hidden_states.squeeze(0), [module.q_proj, module.k_proj, module.v_proj], kernels.products)
    query, key, value = (states.unflatten(1, (-1, module.head_dim)) for states in projected)  # [rows, heads, dim]
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    cos, sin = (angles.transpose(0, 1).to(query.dtype) for angles in position_embeddings)
    sin = sin[..., : module.head_dim // 2]
    query, key = (_Rotate.apply(states, cos, sin, kernels) for states in (query, key))  # type: ignore[no-untyped-call]
    by_head = (states.transpose(0, 1)[None] for states in (query, key, value))
    attended, _weights = attend(module, *by_head, None, **options_of(module))
    if type(module.o_proj) is not nn.Linear:
        return module.o_proj(attended.flatten(2)), None
    return project(attended.flatten(2), [module.o_proj], kernels.products)[0], None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernels = kernels
        return kernels.rotate(states.detach(), cos, sin)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return ctx.kernels.rotate(grads[0], cos, -sin), None, None, None
