"""Routed experts, which transformers keeps in two stacked tensors, as grouped products over tokens sorted by expert.

PEFT adapts a stack by adding B A to all of it, which copies the layer's experts and keeps the copy. Here an adapter
is two narrow products of its own. A stack may be in four bits, and the activation is made again in the backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mixtune_trainers.step.four_bit import quant_state_of, readable
from mixtune_trainers.step.precision import compute_dtype, without_autocast
from mixtune_trainers.step.structure import stacks_of, unadapted

_ALIGNED_RANK = 8  # The grouped kernel takes rows that are multiples of 16 bytes.


def experts_forward(module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """hidden: [tokens, width]; chosen, shares: [tokens, experts a token]. `module` may be an adapter around experts."""
    experts, dtype = unadapted(module), compute_dtype(hidden)
    first, second = stacks_of(experts)
    with without_autocast(hidden):
        ids, order = chosen.flatten().sort(stable=True)
        every = torch.arange(experts.num_experts, device=ids.device, dtype=ids.dtype)
        ends = torch.searchsorted(ids, every, right=True, out_int32=True)
        wide = _project(module, first, hidden.to(dtype).index_select(0, order // chosen.shape[1]), ids, ends)
        activate = experts._apply_gate if experts.has_gate else experts.act_fn
        if wide.requires_grad:
            activated = checkpoint(activate, wide, use_reentrant=False, preserve_rng_state=False)
        else:
            activated = activate(wide)
        rows = _project(module, second, activated, ids, ends)
        if experts.has_post_expert_norm:
            rows = experts._apply_post_expert_norm(rows, ids).to(dtype)
        by_token = rows.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return torch.bmm(shares.to(dtype)[:, None], by_token).squeeze(1).to(hidden.dtype)


def _project(module: Any, stack: str, rows: Tensor, ids: Tensor, ends: Tensor) -> Tensor:
    experts = unadapted(module)
    output = _grouped(rows, getattr(experts, stack), ends, transposed=experts.is_transposed)
    if experts.has_bias:
        output = output + F.embedding(ids, getattr(experts, f"{stack}_bias").to(rows.dtype))
    while module is not experts and module.parameter_name != stack:
        module = module.base_layer
    if module is experts or module.disable_adapters:
        return output
    (name,) = module.lora_A
    # PEFT keeps A as [experts * rank, in] and B as [out, rank * experts].
    a = module.lora_A[name].weight.unflatten(0, (experts.num_experts, -1)) * module.scaling[name]
    b = module.lora_B[name].weight.unflatten(1, (-1, experts.num_experts)).permute(2, 0, 1)
    missing = -a.shape[1] % _ALIGNED_RANK
    a, b = F.pad(a.to(rows.dtype), (0, 0, 0, missing)), F.pad(b.to(rows.dtype), (0, missing)).contiguous()
    return output + _grouped(_grouped(rows, a, ends), b, ends)


def _grouped(rows: Tensor, stack: Tensor, ends: Tensor, *, transposed: bool = False) -> Tensor:
    """Each expert's rows through its matrix. `stack` is [experts, out, in], or if transposed [experts, in, out]."""
    output: Tensor = _Grouped.apply(rows.contiguous(), stack, ends, transposed, quant_state_of(stack))  # type: ignore[no-untyped-call]
    return output


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Tensor, ends: Tensor, transposed: bool, quant_state: Any) -> Tensor:
        # The parameter itself and no view: ZeRO-3 frees its data now and gathers it again for backward.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, stack, ends)
        ctx.transposed, ctx.quant_state = transposed, quant_state
        matrices = readable(stack, quant_state).to(rows.dtype)
        return F.grouped_mm(rows, matrices if transposed else matrices.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, stack, ends = ctx.saved_tensors
        grad, grad_rows, grad_stack = grads[0].contiguous(), None, None
        if ctx.needs_input_grad[0]:
            matrices = readable(stack, ctx.quant_state).to(grad.dtype)
            grad_rows = F.grouped_mm(grad, matrices.mT if ctx.transposed else matrices, offs=ends)
        if ctx.needs_input_grad[1]:
            left, right = (rows, grad) if ctx.transposed else (grad, rows)
            grad_stack = F.grouped_mm(left.T, right, offs=ends)
        return grad_rows, grad_stack, None, None, None
