"""The optimizer of ZeRO-0: AdamW on fp32 master weights, which every worker holds whole.

Without ZeRO, DeepSpeed keeps no master copy of bf16 weights and reports no gradient norm in fp32. This class fills
both gaps and offers what the engine reads from a ZeRO optimizer, so that all four stages are driven alike.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class ReplicatedAdamW(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], *, max_grad_norm: float, **settings: Any) -> None:
        self.masters = {parameter: _master_of(parameter) for group in groups for parameter in group["params"]}
        super().__init__([g | {"params": [self.masters[p] for p in g["params"]]} for g in groups], **settings)
        self.overflow = False
        self._global_grad_norm = 0.0  # DeepSpeed reads this name.
        self._max_grad_norm = max_grad_norm
        self.loss_scale = 1.0

    def get_grads_for_reduction(self) -> tuple[list[Tensor], dict[str, list[Tensor]]]:
        """What DeepSpeed averages over the workers: dense gradients, and those of its own MoE layers."""
        return self._gradients(), {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Unscale, clip and update, unless the gradient is not finite. Every worker sees the same gradient."""
        gradients = self._gradients()
        self._global_grad_norm = _norm(gradients) / self.loss_scale
        self.overflow = not math.isfinite(self._global_grad_norm)
        if not self.overflow:
            clipping = max(1.0, (self._global_grad_norm + 1e-6) / self._max_grad_norm) if self._max_grad_norm else 1.0
            # The fused kernel divides by `grad_scale` as it reads the gradient, which saves a pass over memory.
            self.grad_scale = gradients[0].new_full((), self.loss_scale * clipping)
            super().step()
            self.publish()
        self.zero_grad()

    @torch.no_grad()
    def publish(self) -> None:
        """Round the master weights into the model."""
        for parameter, master in self.masters.items():
            if master is not parameter:
                parameter.copy_(master)

    def _gradients(self) -> list[Tensor]:
        """A parameter that the batch did not reach has a zero gradient, as under the other stages."""
        gradients = []
        for master in self.masters.values():
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            gradients.append(master.grad)
        return gradients


def _norm(gradients: list[Tensor]) -> float:
    return float(torch.nn.utils.get_total_norm(gradients, foreach=True))


def _master_of(parameter: nn.Parameter) -> Tensor:
    if parameter.dtype == torch.float32:
        return parameter
    master = parameter.detach().float()
    parameter.register_post_accumulate_grad_hook(partial(_accumulate, master))
    return master


def _accumulate(master: Tensor, parameter: Tensor) -> None:
    """Sum the micro-batches' gradients in fp32: in bf16 the 257th would add nothing."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
