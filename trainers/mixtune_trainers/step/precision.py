"""The step runs the model under autocast. Its own functions cast once, on entry, and then leave autocast."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    # No cache of cast weights: under ZeRO-3 it would keep every layer gathered until the forward pass ends.
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half, cache_enabled=False)


def cast_embeddings(model: nn.Module, dtype: torch.dtype) -> None:
    """Autocast leaves lookups alone, so embeddings that train in fp32 would turn the whole residual stream to fp32."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, output: output.to(dtype))


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(tensor.device.type, enabled=False)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product with `tensor` would run."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype
