"""BitNet's ternary layers: full-precision weights that are rounded to -1, 0 or 1 in every forward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitNetQuantConfig, PreTrainedModel
from transformers.integrations.bitnet import AutoBitLinear, replace_with_bitnet_linear
from transformers.quantizers import HfQuantizer

from mixtune.errors import UserError


def _ternary(weight: Tensor) -> Tensor:
    exact = weight.float()
    scale = 1.0 / exact.abs().mean().clamp_(min=1e-5)
    return ((exact * scale).round_().clamp_(-1, 1) / scale).to(weight.dtype)


def _eight_bit(inputs: Tensor) -> Tensor:
    exact = inputs.float()
    scale = 127 / exact.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-5)
    return ((exact * scale).round_().clamp_(-128, 127) / scale).to(inputs.dtype)


class _RoundedMatmul(torch.autograd.Function):
    """Gradients pass straight through both roundings."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        inputs = _eight_bit(inputs)
        ctx.save_for_backward(inputs, weight)
        return inputs @ _ternary(weight).to(inputs.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        grad_inputs = grad @ _ternary(weight).to(grad.dtype) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_inputs, None
        return grad_inputs, grad.flatten(0, -2).T @ inputs.flatten(0, -2).to(grad.dtype)


class TernaryLinear(AutoBitLinear):  # type: ignore[misc]
    """The same function as its parent, which compiles at first use and keeps its rounded weight until the backward
    pass: a whole second model on every worker, also under ZeRO-3. This one rounds again instead."""

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs if self.rms_norm is None else self.rms_norm(inputs)
        outputs: Tensor = _RoundedMatmul.apply(inputs, self.weight)  # type: ignore[no-untyped-call]
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


def make_ternary(model: PreTrainedModel, settings: dict[str, Any]) -> None:
    """Swaps in the layers that `from_pretrained` would, on a model without weights."""
    config = BitNetQuantConfig.from_dict(settings)
    if (config.linear_class, config.quantization_mode) != ("autobitlinear", "online"):
        raise UserError(
            "This BitNet checkpoint is packed for inference: its weights are already rounded, so they cannot be "
            "trained. Use the model's bf16 release, whose quantization_config has linear_class: autobitlinear and "
            "quantization_mode: online.",
            "model",
        )
    kept = HfQuantizer.get_modules_to_not_convert(model, config.modules_to_not_convert, model._keep_in_fp32_modules)
    replace_with_bitnet_linear(model, kept, config)
    module: nn.Module
    for module in model.modules():
        if type(module) is AutoBitLinear:
            module.__class__ = TernaryLinear
